"""`duplexrt demo`: a synthetic user pauses in mid-sentence, barges in and gives a backchannel."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from duplexrt import Config, Conversation, events, open_assistant
from duplexrt.utils.arrays import Floats
from duplexrt_tools.conversation_runner import (
    generate_silence,
    generate_silence_until_idle,
    generate_silence_while,
    run_scripted,
)
from duplexrt_tools.recording import PLOT_SUFFIX, ConversationRecorder
from duplexrt_tools.synthetic_user import synthesize_user_speech
from duplexrt_tools.terminal_view import console, open_terminal_view

CONFIG_PATH = Path(__file__).with_name("demo.toml")
CUE_TIMEOUT_S = 20


@dataclass(frozen=True)
class ScriptLine:
    text: str
    delay_s: float = 0.5  # silence between the cue and the line
    # The line waits until the assistant is `idle` or `speaking`, or follows the user's last line after a `pause`.
    cue: Literal["idle", "speaking", "pause"] = "idle"


SCRIPT = (
    ScriptLine("Which platform do I need for"),
    ScriptLine("the airport?", 0.5, "pause"),
    ScriptLine("Is there a cafe here?"),
    ScriptLine("Wait, where are the toilets?", 2.5, "speaking"),
    ScriptLine("Okay.", 1.5, "speaking"),
    ScriptLine("What is the capital of Portugal?"),
    ScriptLine("Thank you very much."),
)


async def run_demo(config: Config, output_directory: Path) -> None:
    from duplexrt_tools.timeline_plot import draw_timeline  # imports Matplotlib, which is slow

    utterances = synthesize_user_speech(config, [line.text for line in SCRIPT])
    event_log: list[events.Event] = []

    def count_replies() -> int:
        return sum(isinstance(event, events.ReplyStarted) for event in list(event_log))

    def generate_input(conversation: Conversation) -> Iterator[Floats]:
        reply_count = 0
        for line, samples in zip(SCRIPT, utterances, strict=True):
            if line.cue == "idle":
                yield from generate_silence_until_idle(conversation, CUE_TIMEOUT_S)
            elif line.cue == "speaking":
                yield from generate_silence_while(
                    lambda: count_replies() == reply_count,  # noqa: B023
                    CUE_TIMEOUT_S,
                )
            yield from generate_silence(line.delay_s)
            yield samples
            reply_count = count_replies()
        yield from generate_silence_until_idle(conversation, CUE_TIMEOUT_S)

    recorder = ConversationRecorder(output_directory, "demo")
    async with open_assistant(config) as assistant:
        with open_terminal_view("A scripted visitor talks to the kiosk, in real time.") as show_event:

            def on_event(event: events.Event) -> None:
                event_log.append(event)
                show_event(event)

            await run_scripted(assistant, generate_input, on_event, recorder)
    plot_path = recorder.wav_path.with_suffix(PLOT_SUFFIX)
    draw_timeline(recorder.wav_path, event_log, plot_path)
    console.print(f"Wrote {recorder.wav_path} and {plot_path}", soft_wrap=True)
