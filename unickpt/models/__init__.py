"""What models are made of, and the translation between their implementations."""
