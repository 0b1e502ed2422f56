"""Loads a checkpoint into a running job. Outside its adapters it knows only torch."""
