"""Regions to bytes: buffers, checksums, threads and progress."""
