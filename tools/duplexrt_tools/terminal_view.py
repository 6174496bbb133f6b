"""Shows a conversation in the terminal: finished lines scroll above a live status line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from duplexrt import events

STATE_STYLES = {
    "idle": "dim",
    "nonidle": "green",
    "backchannel": "cyan",
    "complete": "blue",
    "incomplete": "yellow",
}
MAX_LIVE_CHARACTERS = 300

console = Console(highlight=False, markup=False, emoji=False)


class TerminalView:
    def __init__(self) -> None:
        self._state: events.UserState = "idle"
        self._transcript = ""
        self._reply: str | None = None
        self._latency = ""

    def show_event(self, event: events.Event) -> None:
        match event:
            case events.UserStateChanged(state=state):
                self._state = state
                self._transcript = "" if state == "idle" else self._transcript
            case events.UserTranscript(text=text):
                self._transcript = text
            case events.UserTurn(text=text):
                _print_line(event, "user", "green", text)
            case events.UserUnfinished(text=text):
                _print_line(event, "user", "green", text, "this turn was still open")
            case events.ReplyStarted(latency_s=latency_s):
                self._reply, self._latency = "", "" if latency_s is None else f"{latency_s * 1000:.0f} ms"
            case events.ReplyProgress(text=text):
                self._reply = text
            case events.ReplyEnded(text=text, interrupted=interrupted):
                self._reply = None
                _print_line(
                    event, "assistant", "blue", text, self._latency, "interrupted" if interrupted else ""
                )
            case events.TaskStarted(text=text):
                _print_line(event, "task", "magenta", text, "started")
            case events.TaskUpdated(text=text, kind=status) | events.TaskEnded(text=text, status=status):
                _print_line(event, "task", "magenta", text[:MAX_LIVE_CHARACTERS], status.replace("_", " "))
            case events.DeviceChanged(connected=connected):
                _print_line(
                    event, "devices", "red", "back again" if connected else "no audio; looking for them again"
                )
            case events.WakeChanged(awake=awake):
                _print_line(event, "wake", "cyan", "listening" if awake else "waiting for the wake phrase")
            case events.Forgotten():
                _print_line(event, "reset", "cyan", "the conversation is forgotten")
            case events.AudioDropped(duration_s=duration_s):
                _print_line(event, "warning", "red", f"{duration_s:.1f} s of input was lost")

    def __rich__(self) -> Text:
        status = Text.assemble(
            (f"● {self._state:<11}", STATE_STYLES[self._state]), self._transcript[-MAX_LIVE_CHARACTERS:]
        )
        if self._reply is not None:
            status.append(f"\n● {'speaking':<11}", "blue").append(self._reply[-MAX_LIVE_CHARACTERS:])
        return status.append(f"\n  latency    {self._latency}" if self._latency else "", "dim")


@contextmanager
def open_terminal_view(title: str) -> Iterator[Callable[[events.Event], None]]:
    """Print `title` and yield a callback that displays each event."""
    console.print(title, style="bold", soft_wrap=True)
    view = TerminalView()
    if console.is_terminal:
        with Live(view, console=console, refresh_per_second=8, transient=True):
            yield view.show_event
    else:
        yield view.show_event


def _print_line(event: events.Event, label: str, style: str, text: str, *notes: str) -> None:
    suffix = f"  ({', '.join(filter(None, notes))})" if any(notes) else ""
    console.print(
        Text.assemble((f"{event.t:7.2f}  ", "dim"), (f"{label:<10}", style), text, (suffix, "dim")),
        soft_wrap=True,
    )
