"""File access, torch.save containers, the inert pickle, staging and commit."""
