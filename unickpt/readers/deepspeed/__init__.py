"""Reads what DeepSpeed saves, and what its own converter makes of that."""
