"""Finds a checkpoint, and chooses the format that reads or writes it."""
