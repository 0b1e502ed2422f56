"""An index's details are what only one framework or format knows."""


class InvalidAfterTransform:
    """Marks a detail that lists the tensors as the files have them. It is void once a transform has changed them."""
