"""What GPT-NeoX saves."""
