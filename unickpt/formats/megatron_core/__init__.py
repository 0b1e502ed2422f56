"""Megatron-Core's checkpoints, with every format of its distributed optimizer."""
