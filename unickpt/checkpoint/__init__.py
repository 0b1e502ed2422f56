"""Find, open and verify a checkpoint of any format."""
