"""Top-k and top-p sampling, and the repetition penalty."""

import numpy as np
import pytest

from duplexrt.models.sampling import apply_repetition_penalty, sample_index

PROBABILITIES = np.array([0.1, 0.4, 0.2, 0.3])


@pytest.mark.parametrize(
    ("filters", "expected_weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"top_k": 9}, [1, 4, 2, 3]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),  # Top-p applies to the renormalized top-k.
    ],
)
def test_sample_index_draws_from_filtered_distribution(filters, expected_weights):
    rng = np.random.default_rng(0)
    indices = [sample_index(np.log(PROBABILITIES), rng, **filters) for _ in range(2000)]
    expected = np.array(expected_weights) / sum(expected_weights)
    assert np.bincount(indices, minlength=4) / len(indices) == pytest.approx(expected, abs=0.03)


def test_repetition_penalty_lowers_scores_of_either_sign_once_for_each_occurrence():
    assert apply_repetition_penalty(np.array([8.0, -1, 3]), [0, 1, 0], 2).tolist() == [2, -2, 3]
