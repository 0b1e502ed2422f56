"""The index, views and geometry. No I/O."""
