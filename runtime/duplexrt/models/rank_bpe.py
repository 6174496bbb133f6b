"""Byte-pair encoding for a tokenizer whose merge table was stripped, as Whisper's is in a bundle."""

import math
from itertools import pairwise

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

_PRE_TOKENIZER = ByteLevel(add_prefix_space=False)


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the token IDs of `text`. The rank of a merge is the ID of its result, as in tiktoken."""
    tokens: list[int] = []
    for word, _ in _PRE_TOKENIZER.pre_tokenize_str(text):
        pieces = list(word)
        while len(pieces) > 1:
            rank, index = min(
                (tokenizer.token_to_id(left + right) or math.inf, index)
                for index, (left, right) in enumerate(pairwise(pieces))
            )
            if rank == math.inf:
                break
            pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
        tokens += [token for piece in pieces if (token := tokenizer.token_to_id(piece)) is not None]
    return tokens
