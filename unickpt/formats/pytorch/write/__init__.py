"""Plans the index as state dicts of whole tensors."""
