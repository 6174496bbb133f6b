"""`duplexrt talk`: a conversation on the audio devices, or one for each file."""

import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from duplexrt import Config, Conversation, open_assistant, watching
from duplexrt.audio.devices import AudioDevices
from duplexrt.audio.files import spool_if_pipe, stream_audio
from duplexrt.errors import AudioError, ConfigError
from duplexrt.utils.arrays import Floats
from duplexrt.video.sources import check_video, has_video
from duplexrt_tools.conversation_runner import RATE_HZ, generate_silence_until_idle, run_live, run_scripted
from duplexrt_tools.recording import ConversationRecorder, get_recording_paths
from duplexrt_tools.terminal_view import open_terminal_view


@contextmanager
def spool_pipes(paths: list[Path]) -> Iterator[list[Path]]:
    """Yield `paths` with each pipe replaced by a temporary copy, because every input is read more than once."""
    with ExitStack() as stack:
        files = []
        for path in paths:
            if path.is_fifo():
                print(f"Reading {path} until its writer closes it.", file=sys.stderr)
            files.append(stack.enter_context(spool_if_pipe(path)))
        yield files


def check_inputs(config: Config, files: list[Path], output_directory: Path | None) -> None:
    """Raise if the config, the files or (without files) the audio devices are unusable."""
    if config.visitors.push_to_talk:
        raise ConfigError("`talk` has no button for `visitors.push_to_talk`; use `serve`, `ros` or the API")
    if config.devices.camera:
        check_video(Path(config.devices.camera))
    if not files:
        with AudioDevices(config.devices):
            return
    check_files(files, output_directory)


def check_files(files: list[Path], output_directory: Path | None) -> None:
    """Raise if a file cannot be decoded, or if its recording would have the name of an input or another recording."""
    for path in files:
        deque(stream_audio(path, RATE_HZ), maxlen=0)
    if output_directory:
        stem, count = Counter(path.stem for path in files).most_common(1)[0]
        if count > 1:
            raise AudioError(
                f"{count} inputs are called `{stem}`, so their recordings would overwrite each other"
            )
        input_ids = {_get_file_id(path) for path in files}
        for output_path in (
            recording_path
            for path in files
            for recording_path in get_recording_paths(output_directory, path.stem)
        ):
            if output_path.exists() and _get_file_id(output_path) in input_ids:
                raise AudioError(
                    f"the recording would overwrite the input {output_path}; choose another directory"
                )


async def run_talk(config: Config, files: list[Path], output_directory: Path | None, tail_s: float) -> None:
    async with open_assistant(config) as assistant:
        for path in files:
            with open_terminal_view(path.name) as show_event:
                recorder = ConversationRecorder(output_directory, path.stem) if output_directory else None
                await run_scripted(
                    assistant, partial(_generate_file_input, path, tail_s), show_event, recorder
                )
        if not files:
            with open_terminal_view("Listening. Ctrl-C ends the conversation.") as show_event:
                recorder = (
                    ConversationRecorder(output_directory, time.strftime("talk-%Y%m%d-%H%M%S"))
                    if output_directory
                    else None
                )
                await run_live(assistant, show_event, recorder)


def _generate_file_input(path: Path, tail_s: float, conversation: Conversation) -> Iterator[Floats]:
    video = conversation.config.devices.camera or (has_video(path) and path)
    with watching(conversation, video) if video else nullcontext():
        yield from stream_audio(path, RATE_HZ)
        yield from generate_silence_until_idle(conversation, tail_s)


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
