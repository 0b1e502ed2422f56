"""Readers build the index of a checkpoint, and move no tensor data."""
