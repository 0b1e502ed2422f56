"""Functions from an index to an index. They move no bytes."""
