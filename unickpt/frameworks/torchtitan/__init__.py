"""What torchtitan saves."""
