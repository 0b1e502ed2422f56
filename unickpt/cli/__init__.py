"""The `unickpt` command."""
