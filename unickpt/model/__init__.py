"""The index and its arithmetic. No I/O."""
