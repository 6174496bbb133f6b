"""Reads labelled recordings from a manifest.jsonl, or from Full-Duplex-Bench's layout."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from duplexrt import DuplexError
from duplexrt.audio.files import read_audio
from duplexrt.utils.arrays import Floats
from duplexrt_tools.conversation_runner import RATE_HZ

MANIFEST_FILE = "manifest.jsonl"
SAMPLE_FILE = "input.wav"
USER_LEVEL_DB = -26  # RMS of speech, relative to full scale

Seconds = Annotated[float, msgspec.Meta(ge=0)]


class Clip(msgspec.Struct, frozen=True):
    file: str
    label: str = "complete"
    category: str = ""
    text: str | None = None
    speaker: str | None = None
    speech_start: Seconds | None = None
    speech_end: Seconds | None = None
    pauses: list[tuple[Seconds, Seconds]] | None = None
    name: str = ""  # unique within a run

    @property
    def start_s(self) -> float:
        """The labelled start of speech, or 0 if there is none."""
        return self.speech_start or 0

    @property
    def end_s(self) -> float:
        """The labelled end of speech, or 0 if there is none."""
        return self.speech_end or 0

    def read_samples(self) -> Floats:
        return read_audio(Path(self.file), RATE_HZ)

    def read_normalized(self, level_db: float = USER_LEVEL_DB) -> Floats:
        """Return the samples scaled so that the speech (if unlabelled, the loudest second) has an RMS of `level_db`."""
        samples = self.read_samples()
        powers = np.square(samples, dtype=np.float64)
        if self.speech_end:
            power = powers[round(self.start_s * RATE_HZ) : round(self.speech_end * RATE_HZ)].mean()
        else:
            power = max(
                powers[start : start + RATE_HZ].mean()
                for start in range(0, max(len(powers) - RATE_HZ, 1), RATE_HZ // 4)
            )
        scaled: Floats = samples * np.float32(10 ** (level_db / 20) / np.sqrt(power + 1e-12))
        return scaled


class _SpanAnnotation(msgspec.Struct):
    timestamp: tuple[Seconds, Seconds]


class _OverlapAnnotation(msgspec.Struct):
    timestamps: tuple[Seconds, Seconds]


_SpanAnnotations = Annotated[list[_SpanAnnotation], msgspec.Meta(min_length=1)]


def read_clips(directory: Path) -> list[Clip]:
    """Read the manifest in `directory`, or else those in its subdirectories, or else Full-Duplex-Bench samples."""
    manifest_path = directory / MANIFEST_FILE
    manifest_paths = (
        [manifest_path] if manifest_path.exists() else sorted(directory.glob(f"*/{MANIFEST_FILE}"))
    )
    clips = [clip for path in manifest_paths for clip in _read_manifest(path)]
    sample_paths = sorted([*directory.glob(f"*/{SAMPLE_FILE}"), *directory.glob(f"*/*/{SAMPLE_FILE}")])
    if not (clips or sample_paths):
        raise DuplexError(f"{directory} has no {MANIFEST_FILE} that lists clips, and no ID/{SAMPLE_FILE}")
    return _assign_unique_names(
        clips or [_read_full_duplex_bench_clip(path.absolute()) for path in sample_paths]
    )


def _assign_unique_names(clips: list[Clip]) -> list[Clip]:
    named_clips, counts = [], Counter[str]()
    for clip in clips:
        path = Path(clip.file)
        counts[
            name := f"{clip.category}-{path.parent.name}" if is_full_duplex_bench_clip(clip) else path.stem
        ] += 1
        named_clips.append(
            msgspec.structs.replace(clip, name=name if counts[name] == 1 else f"{name} ({counts[name]})")
        )
    return named_clips


def is_full_duplex_bench_clip(clip: Clip) -> bool:
    return clip.label in ("turn_taking", "interrupt", "metadata", "no_turn")


def _read_full_duplex_bench_clip(path: Path) -> Clip:
    """Return a clip whose label is the annotation file's stem and whose category is the subset's name."""
    for label in "turn_taking", "interrupt", "metadata":
        if (annotation := path.with_name(f"{label}.json")).is_file():
            try:
                decoded = msgspec.json.decode(
                    annotation.read_text("utf-8-sig", "replace"), type=_OverlapAnnotation | _SpanAnnotations
                )
            except msgspec.DecodeError as error:
                raise DuplexError(f"{annotation}: {error}") from error
            start_s, end_s = (
                decoded.timestamps if isinstance(decoded, _OverlapAnnotation) else decoded[0].timestamp
            )
            return Clip(str(path), label, path.parent.parent.name, speech_start=start_s, speech_end=end_s)
    return Clip(str(path), "no_turn", path.parent.parent.name)


def _read_manifest(path: Path) -> list[Clip]:
    clips = []
    for line_number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            clip = msgspec.json.decode(line, type=Clip, strict=False)
        except msgspec.DecodeError as error:
            raise DuplexError(f"{path}, line {line_number}: {error}") from error
        label, category = (text.strip().lower() for text in (clip.label, clip.category))
        if clip.speech_end is None and label == "complete" and category not in ("noise", "rir"):
            raise DuplexError(f"{path}, line {line_number}: a turn needs its `speech_end`")
        clips.append(
            msgspec.structs.replace(clip, file=str(path.parent / clip.file), label=label, category=category)
        )
    return clips
