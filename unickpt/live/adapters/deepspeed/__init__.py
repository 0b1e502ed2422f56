"""A live DeepSpeed engine."""
