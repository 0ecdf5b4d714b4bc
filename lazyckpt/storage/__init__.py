"""Reads bytes from disks, URLs and the Hub, and stages and publishes what is written there."""
