"""An index is many small objects, and none of them garbage. Collecting meanwhile would only walk the whole heap."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG, _OLDER = 100_000, 100


@contextmanager
def collecting_seldom() -> Iterator[None]:
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < _YOUNG:  # the job has chosen, or an outer call has
        yield
        return
    gc.set_threshold(_YOUNG, _OLDER, _OLDER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
