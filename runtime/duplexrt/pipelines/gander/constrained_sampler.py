"""Samples the thinker's next token from those that the unit grammar allows at the current position."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from duplexrt.models.gander.thinker import Thinker
from duplexrt.models.sampling import sample_index
from duplexrt.utils.arrays import Floats

TEMPERATURE = 0.7
TOP_K = 20
TOP_P = 0.8
REPETITION_PENALTY = 1.05
REPETITION_WINDOW_TOKENS = 512


class ConstrainedSampler:
    def __init__(self, model: Thinker, rng: np.random.Generator) -> None:
        self._rng = rng
        self._chunk_end = model.controls.chunk_end
        self._text_tokens = np.setdiff1d(
            np.arange(model.tokenizer.get_vocab_size()), list(model.spec.controls.values())
        )
        self.recent_tokens: deque[int] = deque(maxlen=REPETITION_WINDOW_TOKENS)

    def sample_token(self, logits: Floats, control_tokens: Sequence[int], *, allow_text: bool = False) -> int:
        """Sample one of `control_tokens` or, with `allow_text`, a text token."""
        allowed = (
            np.concatenate([control_tokens, self._text_tokens]) if allow_text else np.array(control_tokens)
        )
        # The end of the chunk is sampled first from the unfiltered distribution, because top-k would exclude it.
        if (
            self._chunk_end in control_tokens
            and allowed[sample_index(logits[allowed], self._rng)] == self._chunk_end
        ):
            return self._chunk_end
        allowed, scores = allowed[allowed != self._chunk_end], logits / TEMPERATURE
        # Unlike `apply_repetition_penalty`, this divides once for each distinct token, whatever the score's sign.
        scores[list(set(self.recent_tokens))] /= REPETITION_PENALTY
        token = int(allowed[sample_index(scores[allowed], self._rng, TOP_K, TOP_P)])
        self.recent_tokens.append(token)
        return token
