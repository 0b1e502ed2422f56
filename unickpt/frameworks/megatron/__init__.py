"""Megatron's arguments, placements, vocabulary padding and random state."""
