"""Builds the index of an ordinary DeepSpeed checkpoint."""
