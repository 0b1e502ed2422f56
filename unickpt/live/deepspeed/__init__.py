"""The adapter for DeepSpeed, and the only code that imports it. It detects features, not versions."""
