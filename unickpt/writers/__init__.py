"""Writers say which regions of an index go where."""
