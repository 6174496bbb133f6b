"""The state that scenarios share: the system under test, the clips, the output directory and the trace."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from rich.progress import track

from duplexrt import DuplexError
from duplexrt.events import ReplyOrigin
from duplexrt_tools.bench.clips import Clip
from duplexrt_tools.bench.systems import LocalSystem, RealtimeServerError, SystemUnderTest
from duplexrt_tools.bench.trace import PerfettoTrace
from duplexrt_tools.bench.trial import LOCAL_ONLY_MESSAGE, SimulatedRoom, Trial, TrialScript
from duplexrt_tools.recording import ConversationRecorder
from duplexrt_tools.terminal_view import console

Element = TypeVar("Element")

# Within the output directory.
RECORDINGS_DIRECTORY = "recordings"
REPORT_FILE, HTML_REPORT_FILE, TRACE_FILE = "report.json", "report.html", "trace.json"
SAMPLE_OUTPUT_FILE = "output.wav"  # in SUBSET/ID/, for Full-Duplex-Bench's own scripts


class MissingClipsError(DuplexError):
    """No clip has the label or category that a scenario needs."""


@dataclass
class BenchContext:
    system: SystemUnderTest
    clips: list[Clip]
    every: int = 1
    output_directory: Path | None = None
    default_origin: ReplyOrigin | None = None  # for a system that does not report the origin of its replies
    show_progress: bool = False
    trace: PerfettoTrace = field(default_factory=PerfettoTrace)
    first_words: dict[str, str] = field(default_factory=dict)  # by file, as transcribed with no overlap
    _last_trial_succeeded: bool = False

    @property
    def local_system(self) -> LocalSystem:
        if not isinstance(self.system, LocalSystem):
            raise DuplexError(LOCAL_ONLY_MESSAGE)
        return self.system

    def track_progress(self, elements: Sequence[Element]) -> Iterable[Element]:
        if not self.show_progress:
            return elements
        return track(elements, "Playing clips", console=console, transient=True, auto_refresh=False)

    def select_clips(
        self, description: str, predicate: Callable[[Clip], object], every: int = 0
    ) -> list[Clip]:
        if not (clips := list(filter(predicate, self.clips))):
            raise MissingClipsError(f"this scenario needs {description}, and the directory has none")
        return clips[:: every or self.every]

    def select_requests(self) -> list[Clip]:
        return self.select_clips(
            "clips labelled `complete`", lambda clip: clip.label == "complete" and clip.speech_end
        )

    def select_stop_commands(self) -> list[Clip]:
        return [clip for clip in self.clips if (clip.text or "").strip().lower() == "stop"]

    async def run_trial(self, name: str, script: TrialScript, room: SimulatedRoom | None = None) -> Trial:
        trial = Trial(f"{room.name}-{name}" if room else name, self.default_origin)
        input_script: TrialScript = (lambda _: trial.add_echo(script(trial), room)) if room else script
        await self._run_with_recovery(
            trial,
            input_script,
            ConversationRecorder(self.output_directory / RECORDINGS_DIRECTORY, trial.name)
            if self.output_directory
            else None,
        )
        self.trace.add_trial(trial)
        return trial

    async def _run_with_recovery(
        self, trial: Trial, script: TrialScript, recorder: ConversationRecorder | None
    ) -> None:
        """Run the trial. A server error after a successful trial leaves this one unanswered; any other is raised."""
        try:
            await self.system.run_trial(trial, script, recorder)
        except RealtimeServerError as error:
            if not self._last_trial_succeeded:
                raise
            console.print(f"  {trial.name}: {error}", soft_wrap=True)
            self._last_trial_succeeded = False
        else:
            self._last_trial_succeeded = True

    async def run_unrecorded(self, script: TrialScript) -> Trial:
        """Run `script` in lock step, without recording or tracing it."""
        trial = Trial()
        await LocalSystem(self.local_system.assistant, lock_step=True).run_trial(trial, script, None)
        return trial
