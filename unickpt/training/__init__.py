"""The training state, whichever format holds it: steps, schedulers and optimizer positions."""
