"""Facts that readers, writers and adapters share. No framework is imported here."""
