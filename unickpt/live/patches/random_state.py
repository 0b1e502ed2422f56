"""Random states for ranks that the saving job did not have."""

import random

import numpy as np
import torch

from unickpt.training.seeds import derive_seed


def seed_rank(step: int, rank: int) -> None:
    """Each rank gets another state, and the same one on every rerun."""
    script_seed = torch.get_rng_state()[:8]
    seed = derive_seed(step, rank)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    # Samplers are seeded with torch.initial_seed(), which the state begins with. It has to stay what all ranks share.
    torch.set_rng_state(torch.cat([script_seed, torch.get_rng_state()[8:]]))
