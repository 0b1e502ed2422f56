"""DeepSpeed's checkpoints, ordinary and universal."""
