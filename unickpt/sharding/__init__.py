"""How tensors are cut across ranks: rules files, cuts and slots."""
