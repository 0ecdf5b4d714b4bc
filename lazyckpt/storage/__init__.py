"""Bytes: reading them from disk or the Hub, and staging and publishing what is written."""
