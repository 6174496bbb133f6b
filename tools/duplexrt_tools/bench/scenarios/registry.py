"""Maps each `--scenario` value to its function. The keys are public, and are stored in reports."""

from collections.abc import AsyncIterator, Callable

from duplexrt_tools.bench.context import BenchContext
from duplexrt_tools.bench.metrics import Metric
from duplexrt_tools.bench.scenarios import barge_in, turn_taking
from duplexrt_tools.bench.scenarios.brain import measure_brain
from duplexrt_tools.bench.scenarios.full_duplex_bench import measure_full_duplex_bench
from duplexrt_tools.bench.scenarios.latency_curve import measure_latency_curve
from duplexrt_tools.bench.scenarios.serve import measure_server

Scenario = Callable[[BenchContext], AsyncIterator[Metric]]

# These need only a system's audio, so they run on any system.
BLACK_BOX_SCENARIOS: dict[str, Scenario] = {
    "turns": turn_taking.measure_turns,
    "pause": turn_taking.measure_pauses,
    "barge_in": turn_taking.measure_barge_in,
    "background": turn_taking.measure_background_noise,
    "full_duplex_bench": measure_full_duplex_bench,
}
SCENARIOS: dict[str, Scenario] = {
    **BLACK_BOX_SCENARIOS,
    "curve": measure_latency_curve,
    "backchannel": barge_in.measure_backchannels,
    "noise": barge_in.measure_noises,
    "interruption": barge_in.measure_interruptions,
    "bystander": barge_in.measure_bystanders,
    "echo": barge_in.measure_echo,
    "brain": measure_brain,
    "serve": measure_server,
}
