"""What verl saves beside the model."""
