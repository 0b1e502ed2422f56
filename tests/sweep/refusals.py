"""The refusals that can be defended; docs/sweep.md does. Each needs its words, and grounds that the sweep can see."""

import re

REASONS = {}


def reason_for(error, chain):
    """`chain` ends with the step that was refused."""
    text = str(error)
    return next((name for name, (words, holds) in REASONS.items() if re.search(words, text) and holds(chain)), None)
