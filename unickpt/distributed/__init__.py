"""The workers of one command, or the ranks of one job."""
