"""A conversation in an LLM's KV cache: a pinned prefix, a sliding window of exchanges, and an open tail.

The caller specifies the tokens of the tail. The common prefix with the cached tail is kept and the rest is rolled
back, so prefill during speech, a discarded speculative reply and an interrupted reply all use one mechanism.
The oldest exchanges are evicted by `KvWindow.evict_to_fit` when the window is full.
"""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
from tokenizers.decoders import DecodeStream

from duplexrt.engines.protocols import Tensor
from duplexrt.errors import ConfigError
from duplexrt.models.decoder import DecoderStream, create_prefilled_stream
from duplexrt.models.llm import LanguageModel
from duplexrt.utils.disk_cache import load_or_compute
from duplexrt.utils.steps import Steps

WINDOW_TOKENS = 512
MAX_MESSAGE_TOKENS = 200  # A longer user message keeps its end, and a longer reply its start.
MAX_PREFIX_TOKENS = 1024
PREFILL_STEP_TOKENS = 16
PREFIX_STEP_TOKENS = 8  # A new prefix takes seconds, and another conversation may wait for one of its steps.
MAX_EXCHANGES = 8
CAPACITY_STEP_TOKENS = 128  # Capacities are rounded up, because a GPU engine pools one KV cache of each size.


class PromptPrefix:
    """A system prompt and example exchanges, prefilled once for all conversations.

    If `model_cache_key` is set, the KV cache is also stored on disk. It must then be in host memory.
    """

    def __init__(
        self,
        model: LanguageModel,
        system_prompt: str,
        examples: list[tuple[str, str]],
        model_cache_key: str = "",
    ) -> None:
        self.model = model
        self._suffix_tokens = list(model.chat.after_system)
        for user_text, assistant_text in examples:
            self._suffix_tokens += model.encode_exchange(model.encode_message(user_text), assistant_text)
        max_tokens = min(MAX_PREFIX_TOKENS, model.decoder.spec.max_positions - WINDOW_TOKENS)
        self._token_budget = max_tokens - len(model.chat.before_system) - len(self._suffix_tokens)
        if (excess_tokens := len(model.encode_message(system_prompt)) - self._token_budget) > 0:
            raise ConfigError(f"the persona is {excess_tokens} tokens too long; move details to `facts`")
        tokens = self.encode_prefix(system_prompt)
        self.length = len(tokens)

        def prefill_cache() -> Tensor:
            # A GPU engine returns the cache to its pool when the stream is garbage collected.
            self._stream = create_prefilled_stream(model.decoder, tokens)
            return self._stream.graph.cache

        self.cache = (
            load_or_compute(f"{model_cache_key} {tokens}", prefill_cache)
            if model_cache_key
            else prefill_cache()
        )

    def encode_prefix(self, system_prompt: str) -> list[int]:
        system_tokens = self.model.encode_message(system_prompt)[: self._token_budget]
        return self.model.chat.before_system + system_tokens + self._suffix_tokens


def generate_greedy(
    model: LanguageModel,
    feed_tokens: Callable[[list[int]], Tensor],
    pending_tokens: list[int],
    penalties: dict[int, float],
    max_tokens: int,
) -> Iterator[str]:
    """Yield the text of each generated token. `pending_tokens` is the part of the prompt not yet prefilled.

    `feed_tokens` returns [1, vocabulary] logits on the decoder's device, from which only a token ID is copied.
    """
    kernels, bias = model.decoder.graph.kernels, np.zeros(model.decoder.vocabulary_size, np.float32)
    bias[list(penalties)] -= list(penalties.values())
    device_bias = kernels.copy_to_device(bias)
    detokenizer = DecodeStream(skip_special_tokens=True)
    for _ in range(min(max_tokens, MAX_MESSAGE_TOKENS)):
        (token,) = kernels.select_tokens(feed_tokens(pending_tokens), device_bias)
        if token in model.chat.stop_tokens:
            return
        pending_tokens = [token]
        yield detokenizer.step(model.tokenizer, token) or ""


class ChatContext:
    """The history may be edited while a reply is generated, so edits reach the KV cache at the next prefill."""

    def __init__(self, prefix: PromptPrefix) -> None:
        self._prefix = prefix
        self.model = prefix.model
        self._stream = DecoderStream(prefix.model.decoder, prefix.length + WINDOW_TOKENS)
        self._stream.copy_pinned_prefix(prefix.cache, prefix.length)
        self._tail: list[int] = []
        self._exchanges: deque[tuple[str, str]] = deque(maxlen=MAX_EXCHANGES)
        self._pending_exchanges: deque[list[int]] = deque(maxlen=MAX_EXCHANGES)  # Not yet in the KV cache.
        self._stale_exchange: list[int] = []  # The last cached exchange, if its reply has been truncated.
        self._pending_system_prompt: str | None = None
        self._pending_prefix: list[int] = []  # This context's own prefix, until it is prefilled and pinned.

    def append_exchange(self, user_text: str, assistant_text: str) -> None:
        self._exchanges.append((user_text, assistant_text))
        self._pending_exchanges.append(self._encode_exchange(user_text, assistant_text))

    def truncate_last_reply(self, played_text: str) -> None:
        if self._exchanges:
            user_text, previous_reply = self._exchanges.pop()
            if self._pending_exchanges:
                self._pending_exchanges.pop()
            else:
                self._stale_exchange = self._encode_exchange(user_text, previous_reply)
            self.append_exchange(user_text, played_text)

    def set_system_prompt(self, system_prompt: str) -> None:
        self._pending_system_prompt = system_prompt

    def clear(self) -> None:
        self._stream.window.clear()
        self._tail, self._stale_exchange = [], []
        self._exchanges.clear()
        self._pending_exchanges.clear()

    def prefill(self, user_text: str) -> Steps[None]:
        yield from self._apply_pending_updates()
        yield from self._sync_tail(self._encode_user_message(user_text))

    def generate_reply(self, user_text: str, penalties: dict[int, float], max_tokens: int) -> Iterator[str]:
        """Yield the greedy reply incrementally. A step that produces no text yields an empty string."""
        yield from ("" for _ in self._apply_pending_updates())
        prompt = self._encode_user_message(user_text) + self.model.chat.after_user
        # The logits of the last token are needed, so it is fed even if it is already cached.
        cached_count = min(self._count_cached_tokens(prompt), len(prompt) - 1)
        split_index = max(cached_count, len(prompt) - PREFILL_STEP_TOKENS)
        yield from ("" for _ in self._sync_tail(prompt[:split_index]))
        yield from generate_greedy(self.model, self._feed_tokens, prompt[split_index:], penalties, max_tokens)

    def _encode_user_message(self, user_text: str) -> list[int]:
        return self.model.encode_message(user_text)[-MAX_MESSAGE_TOKENS:]

    def _encode_exchange(self, user_text: str, assistant_text: str) -> list[int]:
        truncated_text = self.model.tokenizer.decode(self.model.encode(assistant_text)[:MAX_MESSAGE_TOKENS])
        return self.model.encode_exchange(self._encode_user_message(user_text), truncated_text)

    def _reset_with_system_prompt(self, system_prompt: str) -> None:
        self._pending_prefix, decoder = self._prefix.encode_prefix(system_prompt), self.model.decoder
        capacity = len(self._pending_prefix) + WINDOW_TOKENS
        capacity = min(capacity + -capacity % CAPACITY_STEP_TOKENS, decoder.spec.max_positions)
        self._stream, self._tail, self._stale_exchange = DecoderStream(decoder, capacity), [], []
        self._pending_exchanges = deque(
            (self._encode_exchange(*texts) for texts in self._exchanges), MAX_EXCHANGES
        )

    def _count_cached_tokens(self, tokens: list[int]) -> int:
        """Return the length of the common prefix of `tokens` and the cached tail."""
        pairs = zip(self._tail, tokens, strict=False)
        return next(
            (index for index, (cached, requested) in enumerate(pairs) if cached != requested),
            min(len(self._tail), len(tokens)),
        )

    def _apply_pending_updates(self) -> Steps[None]:
        if self._pending_system_prompt is not None:
            self._reset_with_system_prompt(self._pending_system_prompt)
            self._pending_system_prompt = None
        window = self._stream.window
        if self._pending_prefix:
            yield from self._sync_tail(self._pending_prefix, PREFIX_STEP_TOKENS)
            window.pin_prefix()
            self._tail, self._pending_prefix = [], []
        if self._stale_exchange:
            window.reopen_unit()
            self._tail, self._stale_exchange = (
                self._stale_exchange[: window.length - window.closed_length],
                [],
            )
        while self._pending_exchanges:
            yield from self._sync_tail(self._pending_exchanges[0])
            window.close_unit()
            self._tail = []
            self._pending_exchanges.popleft()

    def _sync_tail(self, tokens: list[int], step_tokens: int = PREFILL_STEP_TOKENS) -> Steps[None]:
        """Make the cached tail equal to `tokens`: roll back to the common prefix, then prefill the rest."""
        del self._tail[self._count_cached_tokens(tokens) :]
        self._stream.window.rollback(self._stream.window.closed_length + len(self._tail))
        for start in range(len(self._tail), len(tokens), step_tokens):
            self._feed_tokens(tokens[start : start + step_tokens])
            yield

    def _feed_tokens(self, tokens: list[int]) -> Tensor:
        logits = self._stream.run_on_device(tokens)[0]
        self._tail += tokens
        return logits
