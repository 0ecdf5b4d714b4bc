"""Reads and writes files on a local or mounted disk."""
