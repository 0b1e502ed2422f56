"""From an index to a checkpoint that Megatron-Core loads on any layout."""
