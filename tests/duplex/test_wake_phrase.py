"""The wake phrase over background speech. tools/benchmarks/stop_and_wake.py scores the whole held-out set."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers.harness import make_silence, scale_to_level, trim_silence

from duplexrt import Config
from duplexrt.config import Visitors
from duplexrt.events import UserTurn

pytestmark = pytest.mark.slow


async def test_invented_names_wake_over_television(assistant, synthesize_user, load_recordings):
    lines = (Path(__file__).parents[1] / "data/wake.jsonl").read_text("utf-8").splitlines()
    read_speech = [
        trim_silence(samples) for samples, entry in load_recordings("asr_en") if not entry.get("band")
    ]
    television = np.concatenate([scale_to_level(samples, -38) for samples in read_speech[:4]])
    single_turn_count = 0
    for case in map(json.loads, lines[6:9]):
        speech = scale_to_level(trim_silence(synthesize_user(case["positives"][1])), -26)
        mixture = np.concatenate([make_silence(2), speech, make_silence(2)])
        config = Config(visitors=Visitors(wake_phrase=case["phrase"]))
        async with assistant.conversation(config=config) as conversation:
            await conversation.process(mixture + television[: len(mixture)])
            turns = [event.text for event in conversation.take_events() if isinstance(event, UserTurn)]
        single_turn_count += len(turns) == 1 and len(turns[0].split()) < len(case["positives"][1].split())
    assert single_turn_count >= 2
