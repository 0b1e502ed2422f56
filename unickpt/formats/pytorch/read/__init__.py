"""Each container is read into one nested state dict, and that into the index."""
