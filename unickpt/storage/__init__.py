"""Where checkpoints lie. Only this package touches a file system."""
