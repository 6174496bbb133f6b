"""Scores offline tool calls on noisy spoken orders, from audio alone and through the public API.

python tools/benchmarks/spoken_orders.py DATA_DIRECTORY REPOSITORY_DIRECTORY

DATA_DIRECTORY has `slots.json` (each slot's values) and `index.jsonl` (each clip's `path` and `slots`).
REPOSITORY_DIRECTORY is a checkout of Picovoice/speech-to-intent-benchmark. The output is one JSON line for each
clip, and then the count of each outcome.
"""

import argparse
import asyncio
import inspect
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from spoken_orders_data import OrderClip, load_splits, mix_clip

from duplexrt import Assistant, open_assistant
from duplexrt.events import ReplyEnded, UserTurn
from duplexrt.utils.arrays import CLOCK_RATE_HZ

TRAILING_NOISE_SAMPLES = 2 * CLOCK_RATE_HZ  # So that a turn at the very end of a clip can end.
MAX_SILENCE_SECONDS = 6
TOOL_THREAD_WAIT_S = 0.05

Call = dict[str, str]


def build_tool(
    slot_values: Mapping[str, Sequence[str]], required_slots: set[str], calls: list[Call]
) -> Callable[..., str]:
    """Return a function with one `Literal` parameter for each slot, which appends its arguments to `calls`."""

    def place_order(**arguments: str | None) -> str:
        """Place an order."""
        calls.append({name: value for name, value in arguments.items() if value is not None})
        return "Done."

    parameters = []
    for name, values in slot_values.items():
        annotation: Any = Literal[tuple(values)]
        parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation)
        if name not in required_slots:
            parameter = parameter.replace(annotation=annotation | None, default=None)
        parameters.append(parameter)
    place_order.__signature__ = inspect.Signature(parameters, return_annotation=str)  # type: ignore[attr-defined]
    place_order.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters} | {
        "return": str
    }
    return place_order


async def score_clip(
    assistant: Assistant, clip: OrderClip, repository_directory: Path, calls: list[Call]
) -> dict[str, Any]:
    """Play `clip` to a new conversation. A question from the assistant gets no answer, so it leads to no call."""
    calls.clear()
    async with assistant.conversation() as conversation:
        await conversation.process(mix_clip(clip, repository_directory, TRAILING_NOISE_SAMPLES))
        for _ in range(MAX_SILENCE_SECONDS):  # A call may start only after its acknowledgement has begun.
            await asyncio.sleep(TOOL_THREAD_WAIT_S)
            if calls or not conversation.busy:
                break
            await conversation.process(np.zeros(CLOCK_RATE_HZ, np.float32))
    events = conversation.take_events()
    expected = {name: value.strip() for name, value in clip.slots.items()}
    return {
        "outcome": "right" if calls == [expected] else "wrong call" if calls else "no call",
        "condition": f"{clip.noise_name} {clip.snr_db} dB",
        "expected": expected,
        "calls": list(calls),
        "turns": [event.text for event in events if isinstance(event, UserTurn)],
        "replies": [event.text for event in events if isinstance(event, ReplyEnded)],
    }


async def run_benchmark(options: argparse.Namespace) -> None:
    splits = load_splits(options.data_directory / "index.jsonl")
    slot_values = json.loads((options.data_directory / "slots.json").read_text())
    required_slots = set(slot_values).intersection(*(clip.slots for clip in splits["development"]))
    calls: list[Call] = []
    outcome_counts: Counter[str] = Counter()
    async with open_assistant(options.config) as assistant:
        assistant.add_tool(build_tool(slot_values, required_slots, calls), safe=True)
        for clip in splits[options.split][options.start : options.stop]:
            record = await score_clip(assistant, clip, options.repository_directory, calls)
            outcome_counts[record["outcome"]] += 1
            print(json.dumps(record), flush=True)
    print(json.dumps(outcome_counts))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("repository_directory", type=Path)
    parser.add_argument("--split", choices=("test", "development"), default="test")
    parser.add_argument("--start", type=int, help="the index of the first clip")
    parser.add_argument("--stop", type=int, help="the index after the last clip")
    parser.add_argument("--config", type=Path, help="a TOML config; the default has no brain")
    asyncio.run(run_benchmark(parser.parse_args()))


if __name__ == "__main__":
    main()
