"""A sample of each of the bench's scenarios, on real recordings. docs/benchmarks.md has the full runs."""

import pytest

from duplexrt_tools.bench.clips import read_clips
from duplexrt_tools.bench.context import BenchContext
from duplexrt_tools.bench.scenarios import barge_in
from duplexrt_tools.bench.scenarios.registry import SCENARIOS
from duplexrt_tools.bench.systems import LocalSystem

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("scenario", "every", "title", "minimum", "maximum"),
    [
        ("pause", 16, "waited out", 0.5, 1),
        ("backchannel", 3, "finish", 0.75, 1),
        ("noise", 4, "finish", 0.75, 1),
        ("interruption", 64, "that end", 0.8, 1),
        ("bystander", 64, "ended by", 0, 0.25),
        ("background", 42, "answered", 0.6, 1),
        ("brain", 125, "fires the callback", 0.6, 1),
    ],
)
async def test_scenario_on_sampled_clips_is_within_bounds(
    assistant, shared_directory, scenario, every, title, minimum, maximum
):
    context = BenchContext(
        LocalSystem(assistant, lock_step=True), read_clips(shared_directory / "audio"), every
    )
    values = [metric.value async for metric in SCENARIOS[scenario](context) if title in metric.name]
    assert values
    assert minimum <= min(values) <= max(values) <= maximum


async def test_echo_scenario_runs_the_overlap_scenarios_in_a_room(assistant, shared_directory, monkeypatch):
    monkeypatch.setattr(barge_in, "ECHO_DURATION_S", 1)
    clips_by_type = {
        (clip.category, clip.label): clip
        for clip in read_clips(shared_directory / "audio")
        if clip.category != "rir"
    }
    (room, *_) = read_clips(shared_directory / "audio/rir")
    clips = [room, *(clip for clip in clips_by_type.values() if clip.text != "stop")]
    metrics = [
        metric
        async for metric in SCENARIOS["echo"](
            BenchContext(LocalSystem(assistant, lock_step=True), clips, every=999)
        )
    ]
    values = {metric.name.removeprefix(f"{room.name}: "): metric.value for metric in metrics}
    assert (values["replies ended by their own echo"], values["requests that end the reply"]) == (0, 1)
