"""Trains the command heads, and writes `runtime/duplexrt/commands/weights.npz`: `python tools/train_commands.py`.

It prints the parser's accuracy on each training domain, with a tool head that was fitted without that domain.
"""

import inspect
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from command_training.domains import DOMAINS
from duplexrt import Config
from duplexrt.brain.tools import TypedTool
from duplexrt.commands import heads
from duplexrt.commands.parser import CommandParser
from duplexrt.commands.schema import CommandContext, ToolSpec
from duplexrt.commands.tokens import tokenize_text
from duplexrt.commands.tool_selection import ToolSelector
from duplexrt.dialogue.intent_classifier import load_training_examples
from duplexrt.engines.onnx_runtime import OnnxRuntimeEngine
from duplexrt.models.sentence_encoder import SentenceEncoder
from duplexrt.pipelines.bundle_resolver import open_bundle
from duplexrt.text.lexicons.english_commands import FUNCTION_WORDS
from duplexrt.text.words import split_lowercase_words
from duplexrt.utils.arrays import Array, Floats

DATA_DIRECTORY = Path(__file__).with_name("command_training")
TEST_DIRECTORY = Path(__file__).parents[1] / "tests/data/commands"
SAMPLES_PER_FRAME = 12
MIN_NGRAM_COUNT = 3
EMBEDDING_SCALE = 2.0  # against n-gram features of 1
SPEECH_ACT_PENALTY, TOOL_PENALTY = 1.0, 0.5  # L2, against the summed loss
NONE_WEIGHT = 0.15  # of a request from another domain, since there are many
TRUNCATION_WORDS = {"the", "to", "a", "an", "and", "by", "with", "in", "my", "your", "at", "for"}
ROUTING_LABELS = {"chat": "statement", "ask": "question", "lookup": "question", "do": "request"}

Encode = Callable[[str], Floats]


class Utterance(NamedTuple):
    domain: str
    text: str
    label: str

    @property
    def tool_names(self) -> list[str]:
        return re.findall(r"(\w+)[(?]", self.label)


def load_utterances() -> list[Utterance]:
    utterances, domain = [], ""
    for line in (DATA_DIRECTORY / "commands.txt").read_text().splitlines():
        if line.startswith("["):
            domain = line[1:-1]
        elif not line.startswith("#"):
            utterances.append(Utterance(domain, *line.split(" => ")))
    return utterances


def generate_speech_acts() -> Iterator[tuple[str, str]]:
    """Yield (speech act, text) pairs from the frames."""
    data, generator = (
        msgspec.toml.decode((DATA_DIRECTORY / "speech_acts.toml").read_bytes()),
        random.Random(0),
    )

    def split_options(text: str) -> list[str]:
        return re.split(r"[|\n]", text.strip())

    def expand_field(match: re.Match[str]) -> str:
        if match[1] in ("verb", "past", "ing"):
            verbs, objects = generator.choice(data["fillers"]["verbs"].splitlines()).split(" : ")
            verb = generator.choice(split_options(verbs)).split()[("verb", "past", "ing").index(match[1])]
            return f"{verb} {expand_frame(generator.choice(split_options(objects)))}"
        if match[1] == "bare":
            return expand_frame("{thing}").split(" ", 1)[1]
        return generator.choice(split_options(data["fillers"][match[1]]))

    def expand_frame(frame: str) -> str:
        return re.sub(r"\{(\w+)\}", expand_field, frame)

    for act in heads.SPEECH_ACTS:
        for frame in split_options(data["frames"][act]) * SAMPLES_PER_FRAME:
            text = expand_frame(frame)
            if generator.random() < 0.15:
                text = f"{generator.choice(split_options(data['frames']['opening']))} {text}"
            if generator.random() < 0.3:  # ASR punctuation is unreliable
                text = text.rstrip(".?!") + generator.choice(["", "."])
            yield act, text
            words = text.split()
            cut_indices = [index for index, word in enumerate(words[:-1], 1) if word in TRUNCATION_WORDS]
            if act == "request" and cut_indices and generator.random() < 0.3:
                ending = generator.choice(["", ".", "...", ", um", ", uh..."])
                yield "incomplete", " ".join(words[: generator.choice(cut_indices)]) + ending


def list_speech_act_examples(utterances: Sequence[Utterance]) -> list[tuple[str, str]]:
    routed = [(ROUTING_LABELS[label], text) for label, text in load_training_examples(ROUTING_LABELS)]
    examples = [
        *generate_speech_acts(),
        *(("question" if text.endswith("?") and act == "statement" else act, text) for act, text in routed),
        *(("request", utterance.text) for utterance in utterances),
    ]
    test_keys = load_test_keys()
    return [(act, text) for act, text in examples if text.isascii() and normalize_text(text) not in test_keys]


def normalize_text(text: str) -> str:
    return " ".join(split_lowercase_words(text))


def load_test_keys() -> set[str]:
    lines = [line for path in TEST_DIRECTORY.glob("*.jsonl") for line in path.read_text().splitlines()]
    return {normalize_text(json.loads(line)["text"]) for line in lines}


def minimize_loss(
    compute_gradient: Callable[[Array], Array], shape: tuple[int, ...], step_count: int
) -> Array:
    """Run Adam from zero, with a linearly decaying step."""
    weights, mean, variance = (np.zeros(shape, np.float32) for _ in range(3))
    for step in range(1, step_count + 1):
        gradient = compute_gradient(weights)
        mean, variance = 0.9 * mean + 0.1 * gradient, 0.99 * variance + 0.01 * gradient**2
        direction = mean / (1 - 0.9**step) / (np.sqrt(variance / (1 - 0.99**step)) + 1e-8)
        weights = weights - 0.1 * (1 - step / step_count) * direction
    return weights


def fit_speech_acts(
    examples: Sequence[tuple[str, str]], encode: Encode
) -> tuple[dict[str, int], Array, Array]:
    """Return the n-gram rows, their weights and the embedding's weights."""
    frames = msgspec.toml.decode((DATA_DIRECTORY / "speech_acts.toml").read_bytes())["frames"]
    frame_words = heads.list_words(re.sub(r"\{\w+\}|\|", " ", " ".join(frames.values())))
    vocabulary = dict.fromkeys({*frame_words, *FUNCTION_WORDS}, 0)
    ngram_sets = [heads.extract_ngrams(text, vocabulary) for _, text in examples]
    counts = Counter(ngram for ngrams in ngram_sets for ngram in ngrams)
    kept = sorted({ngram for ngram, count in counts.items() if count >= MIN_NGRAM_COUNT} | vocabulary.keys())
    rows = {ngram: row for row, ngram in enumerate(kept)}
    example_indices, ngram_indices = np.array(
        [
            (index, rows[ngram])
            for index, ngrams in enumerate(ngram_sets)
            for ngram in sorted(ngrams)
            if ngram in rows
        ]
    ).T
    embeddings = EMBEDDING_SCALE * np.stack([encode(text) for _, text in examples])
    targets = np.array([act for act, _ in examples])[:, None] == heads.SPEECH_ACTS

    def sum_rows(values: Array, indices: Array, row_count: int) -> Array:
        return np.stack([np.bincount(indices, column, row_count) for column in values.T], axis=1)

    def compute_gradient(weights: Array) -> Array:
        logits = (
            sum_rows(weights[ngram_indices], example_indices, len(examples))
            + embeddings @ weights[len(rows) :]
        )
        errors = heads.compute_softmax(logits) - targets
        gradients = sum_rows(errors[example_indices], ngram_indices, len(rows)), embeddings.T @ errors
        return np.asarray(np.concatenate(gradients) + SPEECH_ACT_PENALTY * weights)

    weights = minimize_loss(compute_gradient, (len(rows) + embeddings.shape[1], len(heads.SPEECH_ACTS)), 150)
    return rows, weights[: len(rows)], EMBEDDING_SCALE * weights[len(rows) :]


class ToolExample(NamedTuple):
    domain: str
    features: Array  # (tools, features)
    target_index: int  # the tool count stands for no tool
    weight: float


def list_tool_examples(utterances: Sequence[Utterance], encode: Encode) -> Iterator[ToolExample]:
    """Yield each one-call utterance with its domain's tools, with its own tool alone, and with unrelated tools."""
    selectors = {domain: ToolSelector(get_tool_specs(domain), encode, np.zeros(0)) for domain in DOMAINS}
    generator, test_keys = random.Random(0), load_test_keys()

    def compute_features(selector: ToolSelector, text: str) -> Array:
        return selector.compute_features(
            [selector.fill_slots(tool, tokenize_text(text)) for tool in selector.tools]
        )

    for utterance in utterances:
        if len(utterance.tool_names) > 1 or normalize_text(utterance.text) in test_keys:
            continue
        selector = selectors[utterance.domain]
        names = [*(tool.name for tool in selector.tools), "none"]
        target_index = names.index([*utterance.tool_names, "none"][0])
        yield ToolExample(
            utterance.domain,
            compute_features(selector, utterance.text),
            target_index,
            1 if utterance.tool_names else 0.5,
        )
        if utterance.tool_names:
            single = ToolSelector([selector.tools[target_index]], encode, np.zeros(0))
            yield ToolExample(utterance.domain, compute_features(single, utterance.text), 0, NONE_WEIGHT)
        for domain in generator.sample([domain for domain in DOMAINS if domain != utterance.domain], 2):
            features = compute_features(selectors[domain], utterance.text)
            yield ToolExample(domain, features, len(features), NONE_WEIGHT)


def fit_tool_weights(examples: Sequence[ToolExample]) -> Array:
    option_count = 1 + max(len(example.features) for example in examples)
    features = np.stack(
        [
            np.pad(example.features, ((0, option_count - len(example.features)), (0, 0)))
            for example in examples
        ]
    )
    padding = np.array(
        [np.where(np.arange(option_count) > len(example.features), -np.inf, 0) for example in examples]
    )
    targets = np.eye(option_count)[[example.target_index for example in examples]]
    example_weights = np.array([[example.weight] for example in examples])

    def compute_gradient(weights: Array) -> Array:
        errors = example_weights * (heads.compute_softmax(features @ weights + padding) - targets)
        return np.asarray(np.einsum("eo,eof", errors, features) + TOOL_PENALTY * weights)

    return minimize_loss(compute_gradient, features.shape[-1:], 400)


@cache
def get_tool_specs(domain: str) -> tuple[ToolSpec, ...]:
    return tuple(TypedTool(function).spec for function in DOMAINS[domain])


def bind_call(function: Callable[..., None], *arguments: Any, **keywords: Any) -> tuple[str, dict[str, Any]]:
    bound = inspect.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    return function.__name__, dict(bound.arguments)


def score_utterance(parser: CommandParser, utterance: Utterance) -> str:
    """Return "right", "wrong" for a confident call that was not requested, or "missed"."""
    functions = {function.__name__: partial(bind_call, function) for function in DOMAINS[utterance.domain]}
    expected = [eval(call, dict(functions)) for call in utterance.label.split("; ") if "(" in call]
    parsed = parser.parse_turn(utterance.text, CommandContext(get_tool_specs(utterance.domain)))
    calls = []
    if parsed and parsed.is_confident and not parsed.open_command:
        calls = [functions[command.tool.name](**command.arguments) for command in parsed.commands]
    if calls == expected:
        return "right"
    outcome = "wrong" if calls else "missed"
    print(
        f"  {outcome}: {utterance.text} {parsed and [(call.tool.name, call.arguments) for call in parsed.commands]}"
    )
    return outcome


def train_heads(encode: Encode) -> None:
    utterances = load_utterances()
    rows, ngram_weights, embedding_weights = fit_speech_acts(list_speech_act_examples(utterances), encode)
    tool_examples = list(list_tool_examples(utterances, encode))
    weights = heads.HeadWeights(
        rows, ngram_weights, embedding_weights, fit_tool_weights(tool_examples), encode(heads.PROBE_TEXT)
    )
    arrays = {name: value.astype(np.float16) for name, value in vars(weights).items() if name != "ngram_rows"}
    np.savez_compressed(Path(heads.__file__).with_name(heads.WEIGHTS_FILE), ngrams=list(rows), **arrays)
    for domain in DOMAINS:
        tool_weights = fit_tool_weights([example for example in tool_examples if example.domain != domain])
        parser = CommandParser(encode, replace(weights, tool_weights=tool_weights))
        print(
            domain,
            dict(Counter(score_utterance(parser, item) for item in utterances if item.domain == domain)),
        )


if __name__ == "__main__":
    model_directory = open_bundle(Config()).get_model_directory("retriever")
    train_heads(cache(SentenceEncoder(OnnxRuntimeEngine(), model_directory).encode))
