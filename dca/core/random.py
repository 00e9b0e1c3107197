"""Random numbers that depend only on the seed. The global generators are never used."""

from typing import Any

import numpy as np

from dca.core.typing import Array


def create_generator(seed: int, purpose: str) -> np.random.Generator:
    """Return an independent generator for each ``purpose``. Changing the string changes results."""
    return np.random.default_rng([seed, *purpose.encode()])


def resolve_seed(random_state: Any) -> Any:
    """Draw a seed from a NumPy generator, or from entropy for None. Other values pass through."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return random_state


def sample_rows(rows: Array, limit: int, rng: np.random.Generator) -> Array:
    """Return at most ``limit`` of the rows, sampled without replacement and sorted."""
    return rows if len(rows) <= limit else np.sort(rng.choice(rows, limit, replace=False))


def sample_groups(labels: Array, limit: int, rng: np.random.Generator) -> Array:
    """Return the indices of at most ``limit`` random items of each label, ordered by label."""
    order = np.lexsort((rng.random(len(labels)), labels))
    ranks = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return order[ranks < limit]
