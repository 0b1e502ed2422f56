"""The live optimizer and its scheduler."""
