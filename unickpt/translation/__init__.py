"""From one implementation's names to another's, with the optimizer."""
