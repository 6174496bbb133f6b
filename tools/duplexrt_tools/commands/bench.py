"""`duplexrt bench`. The runner imports Matplotlib, which takes a second, so it is imported lazily."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from duplexrt import Config, DuplexError
from duplexrt.config import Visitors
from duplexrt.events import ReplyOrigin
from duplexrt_tools.bench import systems
from duplexrt_tools.bench.clips import Clip
from duplexrt_tools.bench.context import (
    HTML_REPORT_FILE,
    RECORDINGS_DIRECTORY,
    REPORT_FILE,
    SAMPLE_OUTPUT_FILE,
    TRACE_FILE,
    BenchContext,
)
from duplexrt_tools.commands.export import ensure_bundle
from duplexrt_tools.commands.talk import check_files
from duplexrt_tools.terminal_view import console

SystemOpener = AbstractAsyncContextManager[systems.SystemUnderTest]


class BenchOptions(msgspec.Struct, frozen=True):
    """The command's options, named as on the command line."""

    scenario: list[str]
    realtime: str | None
    sound: tuple[str, str] | None
    reply_origin: ReplyOrigin | None
    lock_step: bool
    every: int
    output: Path | None
    name: str


def prepare_system(config: Config, clips: list[Clip], options: BenchOptions) -> SystemOpener:
    """Validate the inputs, export the bundle if it is needed, and return a context manager for the system."""
    if options.lock_step and (options.realtime or options.sound):
        raise DuplexError("--lock-step stops duplexrt's own clock, so it excludes --realtime and --sound")
    check_files([Path(clip.file) for clip in clips], None)
    if options.output:
        _check_output_directory(options.output, clips)
    if options.realtime:
        return systems.open_realtime_system(options.realtime)
    if options.sound:
        return systems.open_sound_device_system(*options.sound)
    ensure_bundle(config)
    return systems.open_local_system(replace(config, greeting="", visitors=Visitors()), options.lock_step)


async def run_bench(opener: SystemOpener, clips: list[Clip], options: BenchOptions) -> None:
    from duplexrt_tools.bench.runner import run_scenarios

    async with opener as system:
        context = BenchContext(
            system,
            clips,
            options.every,
            options.output,
            options.reply_origin,
            show_progress=console.is_terminal,
        )
        await run_scenarios(context, options.scenario, options.name)


def run_compare(report_paths: list[Path], output_directory: Path | None) -> None:
    from duplexrt_tools.bench.runner import compare_reports

    compare_reports(report_paths, output_directory)


def _check_output_directory(output_directory: Path, clips: list[Clip]) -> None:
    recordings_directory = output_directory / RECORDINGS_DIRECTORY
    if recordings_directory.resolve() in {Path(clip.file).resolve().parent for clip in clips}:
        raise DuplexError(f"the recordings would overwrite the clips in {recordings_directory}")
    # Outputs are not numbered, because `--compare DIR` and Full-Duplex-Bench's scripts would read the earlier results.
    for pattern in REPORT_FILE, HTML_REPORT_FILE, TRACE_FILE, f"*/*/{SAMPLE_OUTPUT_FILE}":
        if path := next(output_directory.glob(pattern), None):
            raise DuplexError(f"{path} is from an earlier run; give -o another directory, or remove that run")
