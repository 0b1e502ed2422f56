"""The store for mounted file systems."""
