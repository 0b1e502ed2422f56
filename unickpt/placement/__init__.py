"""Decides how each tensor is cut across tensor-parallel ranks: rules files, recorded patterns, presets."""
