"""An index's details are what only one framework or format knows."""


class InvalidAfterTransform:
    """Marks a detail that lists the tensors as the files have them. It is void once a transform has changed them."""


class Dispensable(frozenset[str]):
    """The tensors that a checkpoint lacks, and that the model's class declares it can do without."""


class NeverRounded(frozenset[str]):
    """The tensors that the model's class holds in fp32, whatever the type of the others."""
