"""Transformer Engine's `_extra_state`: scales and amax histories, in one of several encodings."""
