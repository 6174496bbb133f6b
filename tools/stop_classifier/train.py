"""Trains the stop classifier on the model-written `examples`, and writes its weights into the runtime package.

Each word embedding has a frozen part, a PCA projection of MiniLM's input embedding that lets the model generalize
to words outside the examples, and a trained part. Requires PyTorch.
"""

import argparse
import json
import random
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from duplexrt.bundles.profile import load_profile
from duplexrt.dialogue.intent_classifier import load_training_examples
from duplexrt.text import stop_classifier
from duplexrt.text.stop_classifier import KERNEL_SIZE, UNKNOWN_TOKEN, StopLabel, tokenize_text
from duplexrt.text.words import split_lowercase_words
from duplexrt.utils.arrays import Floats

EXAMPLES_DIRECTORY = Path(__file__).with_name("examples")
PRETRAINED_TOKEN_COUNT = 14_000  # The encoder's vocabulary is in order of frequency.
FROZEN_SIZE, TRAINED_SIZE, HIDDEN_SIZE = 64, 24, 96
STEP_COUNT, BATCH_SIZE = 2000, 64
LEARNING_RATE = 4e-3
ARBITRARY_WORD_COUNT = 400
RANDOM_SENTENCE_COUNT = 5000
CHINESE_KEYWORDS = "停等"
LABEL_SMOOTHING = 0.02
TRAINED_EMBEDDING_DROPOUT = 0.25
LABEL_WEIGHTS = {
    "other": 42,
    "stop": 30,
    "stop_speech": 3,
    "hold": 14,
    "quiet": 3,
    "cancel": 2,
    "unrelated": 10,
    "imperatives": 8,
    "ordinary": 5,
    "random": 10,
}
NEGATIVE_SETS = ("unrelated", "imperatives", "ordinary", "random")
NEGATIONS = (
    "Don't",
    "Do not",
    "Never",
    "No need to",
    "You don't have to",
    "I didn't ask you to",
    "Why did you",
)
NEGATABLE = re.compile(r"(Stop|Halt|Freeze|Abort|Cancel|Wait|Pause|Hold|Shut|Cut|Kill|Quit)\b[^,]*$")
REQUEST_PREFIXES = ("Can you", "Could you please", "I need you to", "You have to", "I said", "Would you")

Examples = dict[str, list[str]]


class StopModel(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, frozen_embeddings: Floats) -> None:
        super().__init__()
        self.frozen = torch.from_numpy(frozen_embeddings)
        self.trained = torch.nn.Parameter(torch.zeros(len(frozen_embeddings), TRAINED_SIZE))
        self.conv1 = torch.nn.Conv1d(FROZEN_SIZE + TRAINED_SIZE, HIDDEN_SIZE, KERNEL_SIZE, padding="same")
        self.conv2 = torch.nn.Conv1d(HIDDEN_SIZE, HIDDEN_SIZE, KERNEL_SIZE, padding="same")
        self.output = torch.nn.Linear(HIDDEN_SIZE, len(StopLabel))

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        """`token_ids` is padded with -1."""
        mask = (token_ids >= 0)[:, None]
        frozen, trained = self.frozen[token_ids], self.trained[token_ids]
        if self.training:
            # A token without a pretrained embedding, such as a Chinese character, has only the trained part.
            is_dropped = (torch.rand(token_ids.shape) < TRAINED_EMBEDDING_DROPOUT) & frozen.any(dim=-1)
            frozen, trained = torch.dropout(frozen, 0.1, True), trained * ~is_dropped[..., None]
        hidden = torch.cat([frozen, trained], dim=-1).transpose(1, 2) * mask
        for layer in self.conv1, self.conv2:
            hidden = layer(hidden).relu() * mask
        return self.output(torch.dropout(hidden.amax(dim=-1), 0.2, self.training))


def load_examples() -> Examples:
    examples = {path.stem: path.read_text("utf-8").splitlines() for path in EXAMPLES_DIRECTORY.glob("*.txt")}
    routing_examples = load_training_examples(["allow_once", "ask", "chat", "do", "fork", "lookup"])
    stop_words = {"stop", "wait", "hold", "hang", "mind", "quiet", "enough", "moment", "second", "cancel"}
    examples["unrelated"] = [
        text for _, text in routing_examples if stop_words.isdisjoint(split_lowercase_words(text))
    ] + examples["reasons"]
    return examples


def remove_overlap(examples: Examples, test_path: Path) -> None:
    """Delete from `examples` and its files each sentence that has the same words as a `text` in `test_path`."""
    test_lines = test_path.read_text("utf-8").splitlines()
    test_words = {tuple(split_lowercase_words(json.loads(line)["text"])) for line in test_lines}
    for name in "unrelated", "imperatives", "ordinary", *(label.value for label in StopLabel):
        examples[name] = [
            text for text in examples[name] if tuple(split_lowercase_words(text)) not in test_words
        ]
        if name != "unrelated":
            (EXAMPLES_DIRECTORY / f"{name}.txt").write_text("\n".join(examples[name]) + "\n", "utf-8")


def load_pretrained_embeddings() -> dict[str, Floats]:
    """Return the whitened PCA projection of the default sentence encoder's embedding of each whole word."""
    profile = load_profile("default")
    repository = profile.models["retriever"]
    tokenizer_path, weights_path = (
        hf_hub_download(repository, name, revision=profile.revisions[repository])
        for name in ("tokenizer.json", "model.safetensors")
    )
    words = {
        word: index
        for word, index in sorted(Tokenizer.from_file(tokenizer_path).get_vocab().items())
        if index < PRETRAINED_TOKEN_COUNT and word.isascii() and word.isalnum()
    }
    table = load_file(weights_path)["embeddings.word_embeddings.weight"][list(words.values())]
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    projection = np.linalg.svd(table - table.mean(axis=0), full_matrices=False)[0][:, :FROZEN_SIZE]
    return dict(zip(words, 0.4 * projection / projection.std(), strict=True))


def sample_example(examples: Examples) -> tuple[list[str], StopLabel]:
    """Return the tokens and the label of a randomly augmented example."""
    (name,) = random.choices(list(LABEL_WEIGHTS), list(LABEL_WEIGHTS.values()))
    text, label = (
        random.choice(examples[name]),
        StopLabel("other" if name in NEGATIVE_SETS else name),
    )

    def choose_text(file_name: str) -> str:
        """Return a line of `file_name` in the same language as `text`."""
        while (choice := random.choice(examples[file_name])).isascii() != text.isascii():
            pass
        return choice

    if NEGATABLE.match(text) and (draw := random.random()) < 0.25:
        if draw < 0.12:
            text, label = f"{random.choice(NEGATIONS)} {text}", StopLabel.OTHER
        else:
            text = f"{random.choice(REQUEST_PREFIXES)} {text}"
    if name == "imperatives" and random.random() < 0.5:  # Otherwise a polite prefix would predict a stop.
        text = f"{random.choice(REQUEST_PREFIXES)} {text}"
    if label in (StopLabel.STOP, StopLabel.HOLD):
        draw = random.random()
        if draw < 0.15:
            text = f"{text}, {choose_text('reasons')}"
        elif draw < 0.22:
            text = f"{choose_text('reasons')}, {text}"
        elif draw < 0.3:
            text = f"{choose_text('hold' if draw < 0.25 else name)}, {text}"
        elif draw < 0.34 and label is StopLabel.STOP:
            text = f"{choose_text('unrelated')}, {text}"
        elif draw < 0.38 and text.isascii():
            text = f"{choose_text('imperatives')}, {text}"
    if random.random() < 0.3:
        text = f"{choose_text('prefixes')}, {text}"
    if random.random() < 0.2:
        text = f"{text}, {choose_text('suffixes')}"
    tokens = tokenize_text(text)
    if random.random() < 0.06:  # The assistant's name.
        tokens[1:1] = [*random.choice([[], ["hey"]]), UNKNOWN_TOKEN, ","]
    for mark in ",", "?":  # ASR punctuation is unreliable, and typed text often has none.
        if random.random() < 0.35:
            tokens = [token for token in tokens if token != mark]
    if len(tokens) > 4 and random.random() < 0.2:
        index = random.randrange(1, len(tokens) - 1)
        # A request keeps its first words, which carry its label.
        if label is StopLabel.OTHER or index > 2:
            tokens[index] = UNKNOWN_TOKEN
    if name == "random":
        tokens[1:-1] = [UNKNOWN_TOKEN if random.random() < 0.25 else token for token in tokens[1:-1]]
    if name == "unrelated" and random.random() < 0.15:
        tokens = [tokens[0], *random.sample([UNKNOWN_TOKEN, *tokens[1:-1]], 1), tokens[-1]]
    return tokens, label


def sample_random_sentences(examples: Examples) -> list[str]:
    """Return long sequences of random words and of random Chinese characters, as negative examples.

    Without them, a word that occurs only in stop commands would make any long sentence one.
    """
    words = [word for text in examples["unrelated"] for word in split_lowercase_words(text) if word.isascii()]
    all_text = "".join(text for texts in examples.values() for text in texts)
    characters = sorted(set(re.findall(r"[\u4e00-\u9fff]", all_text)) - set(CHINESE_KEYWORDS))
    return [
        " ".join(random.choices(tokens, k=random.randint(5, 24)))
        for tokens in (words, characters)
        for _ in range(RANDOM_SENTENCE_COUNT)
    ]


def train_model(examples: Examples) -> dict[str, Any]:
    """Return the arrays of the weights file."""
    pretrained = load_pretrained_embeddings()
    # Arbitrary words are negative examples, so that OTHER is the default for a short unfamiliar utterance.
    example_tokens = {token for texts in examples.values() for text in texts for token in tokenize_text(text)}
    arbitrary_words = random.sample(sorted(pretrained.keys() - example_tokens), ARBITRARY_WORD_COUNT)
    examples = {**examples, "unrelated": examples["unrelated"] + arbitrary_words}
    examples["random"] = sample_random_sentences(examples)
    samples = [sample_example(examples) for _ in range(STEP_COUNT * BATCH_SIZE)]
    trained_tokens = sorted({token for tokens, _ in samples for token in tokens})
    all_tokens = trained_tokens + sorted(pretrained.keys() - set(trained_tokens))
    token_ids = {token: index for index, token in enumerate(trained_tokens)}
    frozen = np.array([pretrained.get(token, np.zeros(FROZEN_SIZE)) for token in all_tokens], np.float32)
    model = StopModel(frozen[: len(trained_tokens)])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=STEP_COUNT)
    for start in range(0, len(samples), BATCH_SIZE):
        batch = samples[start : start + BATCH_SIZE]
        length = max(len(tokens) for tokens, _ in batch)
        inputs = [
            [*map(token_ids.__getitem__, tokens), *[-1] * (length - len(tokens))] for tokens, _ in batch
        ]
        targets = torch.tensor([list(StopLabel).index(label) for _, label in batch])
        logits = model(torch.tensor(inputs))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, targets, label_smoothing=LABEL_SMOOTHING).backward()
        optimizer.step()
        schedule.step()
    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    trained = np.pad(weights.pop("trained"), ((0, len(all_tokens) - len(trained_tokens)), (0, 0)))
    weights = {
        name: value.reshape(len(value), -1) if value.ndim > 1 else value for name, value in weights.items()
    }
    weights["embeddings"] = np.hstack([frozen, trained])
    arrays = {name: value.astype(np.float16) for name, value in weights.items()}
    return {**arrays, "tokens": np.frombuffer("\n".join(all_tokens).encode(), np.uint8)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--exclude", type=Path, help="a JSONL test set whose sentences are deleted from examples/"
    )
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    examples = load_examples()
    if arguments.exclude:
        remove_overlap(examples, arguments.exclude)
    output_path = Path(stop_classifier.__file__).with_name(stop_classifier.WEIGHTS_FILE)
    np.savez_compressed(output_path, **train_model(examples))


if __name__ == "__main__":
    main()
