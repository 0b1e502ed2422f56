"""The live module: its tensors, their match with the checkpoint, its hooks and its extra state."""
