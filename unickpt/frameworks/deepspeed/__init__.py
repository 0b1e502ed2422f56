"""DeepSpeed's names, configuration and recorded state."""
