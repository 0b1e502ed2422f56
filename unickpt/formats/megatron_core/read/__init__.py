"""From Megatron-Core's files to an index."""
