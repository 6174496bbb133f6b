"""A Realtime session's current settings, and the validation of `session.update`."""

import msgspec
from msgspec import UNSET

from duplexrt.bundles.profile import get_language_code
from duplexrt.config import Config
from duplexrt.server.realtime.items import Json, generate_id
from duplexrt.server.realtime.schema import RATE_HZ, FunctionTool, RealtimeError, SessionConfig, TurnDetection

DELAY_SCALE_BY_EAGERNESS = {"low": 2.0, "medium": 1.0, "high": 0.6}
REFERENCE_SILENCE_MS = 500  # The `silence_duration_ms` that maps to a delay scale of 1.


class RealtimeSettings:
    def __init__(self, config: Config, voice_name: str) -> None:
        self.persona = config.persona
        self.has_audio_output = True
        self.turn_detection: TurnDetection | None = TurnDetection(type="semantic_vad")
        self._session_id = generate_id("sess")
        self._config = config
        self._voice_name = voice_name
        self._tools: list[FunctionTool] = []
        self._tool_choice = "auto"

    @property
    def enabled_tools(self) -> list[FunctionTool]:
        return self._tools if self._tool_choice == "auto" else []

    @property
    def delay_scale(self) -> float:
        """The multiplier of the endpointing delay, which the config calls `turns.patience`."""
        detection = self.turn_detection or TurnDetection()
        if detection.silence_duration_ms is not None:
            return min(max(detection.silence_duration_ms / REFERENCE_SILENCE_MS, 0.25), 4)
        return DELAY_SCALE_BY_EAGERNESS.get(detection.eagerness, self._config.turns.patience)

    def apply_update(self, update: SessionConfig) -> None:
        """Apply all of `update`, or raise RealtimeError and change nothing."""
        audio_input, language = update.audio.input, get_language_code(self._config)
        if update.tools and not (self._config.brain.url and self._config.brain.tools):
            message = "Tools require a brain; start the server with --brain."
            raise RealtimeError("unsupported_value", message, "session.tools")
        transcription = audio_input.transcription
        if transcription and (transcription.language or language)[:2].lower() != language:
            param = "session.audio.input.transcription.language"
            raise RealtimeError("unsupported_value", f"This server's language is `{language}`.", param)
        if update.instructions is not None:
            self.persona = update.instructions.strip() or self._config.persona
        if update.output_modalities:
            self.has_audio_output = "audio" in update.output_modalities
        if audio_input.turn_detection is not UNSET:
            self.turn_detection = audio_input.turn_detection
        if update.tools is not None:
            self._tools = update.tools
        if update.tool_choice:
            self._tool_choice = update.tool_choice

    def serialize(self) -> Json:
        """Return the `session` object of `session.created` and `session.updated`."""
        audio_format = {"type": "audio/pcm", "rate": RATE_HZ}
        detection = None
        if self.turn_detection:  # Encoding omits `type` when it has its default value.
            detection = {"type": self.turn_detection.type} | msgspec.to_builtins(self.turn_detection)
        return {
            "type": "realtime",
            "object": "realtime.session",
            "id": self._session_id,
            "model": "duplexrt",
            "instructions": self.persona,
            "output_modalities": ["audio" if self.has_audio_output else "text"],
            "audio": {
                "input": {
                    "format": audio_format,
                    "turn_detection": detection,
                    "transcription": {"model": "duplexrt"},
                },
                "output": {"format": audio_format, "voice": self._voice_name, "speed": 1},
            },
            "tools": [{"type": "function"} | msgspec.to_builtins(tool) for tool in self._tools],
            "tool_choice": self._tool_choice,
            "max_output_tokens": "inf",
        }
