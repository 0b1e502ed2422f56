"""Folders for Hugging Face's libraries: a model, an adapter, or a Trainer's save."""
