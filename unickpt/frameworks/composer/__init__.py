"""What Composer saves."""
