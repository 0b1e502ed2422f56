"""What transformers and PEFT call their tensors and settings."""
