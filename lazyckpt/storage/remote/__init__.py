"""Reads and writes files at URLs: S3, other fsspec file systems, and web servers."""
