"""Token sampling. Scores are a vector of unnormalized log-probabilities, one for each token."""

from collections.abc import Sequence

import numpy as np

from duplexrt.utils.arrays import Array, log_softmax


def apply_repetition_penalty(scores: Array, recent_tokens: Sequence[int] | Array, penalty: float) -> Array:
    """Lower each token's score by the factor `penalty`, once for each of its occurrences in `recent_tokens`."""
    factors = penalty ** np.bincount(np.asarray(recent_tokens, int), minlength=len(scores))
    penalized: Array = np.where(scores < 0, scores * factors, scores / factors)
    return penalized


def select_top_k(scores: Array, count: int) -> Array:
    """Return the indices of the `count` highest scores, in no particular order."""
    count = min(count, len(scores))
    return np.argpartition(scores, -count)[-count:]


def select_top_p(scores: Array, min_probability: float) -> Array:
    """Return the indices of the fewest highest scores whose probabilities sum to `min_probability`."""
    order = np.argsort(-scores)
    cumulative_probabilities = np.exp(log_softmax(scores[order])).cumsum()
    return order[: cumulative_probabilities.searchsorted(min_probability) + 1]


def sample_index(
    scores: Array, rng: np.random.Generator | None, top_k: int | None = None, top_p: float | None = None
) -> int:
    """Sample from the softmax of `scores` after top-k and then top-p filtering. With no `rng`, return the argmax."""
    if rng is None:
        return int(scores.argmax())
    candidates = np.arange(len(scores)) if top_k is None else select_top_k(scores, top_k)
    if top_p is not None:
        candidates = candidates[select_top_p(scores[candidates], top_p)]
    return int(candidates[(scores[candidates] + rng.gumbel(size=len(candidates))).argmax()])
