"""`pipecat_server.py PORT WHISPER VOICE LLM_URL`: Pipecat behind the part of the Realtime protocol that the bench uses.

It imports nothing from duplexrt, so its memory and start-up time are its own. Its settings are the fastest found:
greedy Whisper on every core, a Smart Turn timeout of 0.8 s, and all models loaded and warmed up before a connection.
"""

import base64
import functools
import gc
import json
import os
import sys
from pathlib import Path

import av
import numpy as np
import uvicorn
from fastapi import FastAPI, WebSocket
from faster_whisper import WhisperModel
from loguru import logger
from pipecat.audio.turn.smart_turn.base_smart_turn import SmartTurnParams
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import Frame, InputAudioRawFrame, InterruptionFrame, OutputAudioRawFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.serializers.base_serializer import FrameSerializer
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.piper.tts import PiperTTSService
from pipecat.services.whisper.stt import WhisperSTTService
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport
from pipecat.turns.user_stop import TurnAnalyzerUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.workers.runner import WorkerRunner
from piper import PiperVoice

PORT, WHISPER, VOICE, LLM_URL = sys.argv[1:]
THREADS = len(os.sched_getaffinity(0))
PROMPT = "You are a friendly voice assistant. Answer in one short sentence."

logger.remove()
logger.add(sys.stderr, level="ERROR")
asr = WhisperModel(WHISPER, device="cpu", compute_type="int8", cpu_threads=THREADS)
asr.transcribe = functools.partial(asr.transcribe, beam_size=1, temperature=0, without_timestamps=True)
list(asr.transcribe(np.zeros(16_000, np.float32), language="en")[0])
tts = PiperVoice.load(VOICE)
list(tts.synthesize("Hello."))
PiperVoice.load = lambda *_, **__: tts


class SharedWhisper(WhisperSTTService):
    def _load(self) -> None:
        self._model = asr


class RealtimeSerializer(FrameSerializer):
    def __init__(self) -> None:
        super().__init__()
        self._resampler = av.AudioResampler("s16", "mono", 16_000)

    async def serialize(self, frame: Frame) -> str | None:
        if isinstance(frame, OutputAudioRawFrame):
            return json.dumps(
                {"type": "response.output_audio.delta", "delta": base64.b64encode(frame.audio).decode()}
            )
        return (
            '{"type": "input_audio_buffer.speech_started"}' if isinstance(frame, InterruptionFrame) else None
        )

    async def deserialize(self, data: str | bytes) -> Frame | None:
        if not (pcm := base64.b64decode(json.loads(data).get("audio", ""))):
            return None
        frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, np.int16)[None], "s16", "mono")
        frame.sample_rate = 24_000
        return InputAudioRawFrame(
            b"".join(chunk.to_ndarray().tobytes() for chunk in self._resampler.resample(frame)), 16_000, 1
        )


async def handle_connection(websocket: WebSocket) -> None:
    gc.collect()  # frees earlier connections' detectors, which would inflate peak memory
    await websocket.accept()
    audio_parameters = FastAPIWebsocketParams(
        audio_in_enabled=True, audio_out_enabled=True, serializer=RealtimeSerializer()
    )
    transport = FastAPIWebsocketTransport(websocket, audio_parameters)
    turn_model = LocalSmartTurnAnalyzerV3(cpu_count=THREADS, params=SmartTurnParams(stop_secs=0.8))
    # Each connection has its own detectors, so they are warmed up here.
    turn_model._predict_endpoint(np.zeros(16_000, np.float32))
    (vad := SileroVADAnalyzer(sample_rate=16_000)).set_sample_rate(16_000)
    vad.voice_confidence(bytes(1024))
    strategies = UserTurnStrategies(stop=[TurnAnalyzerUserTurnStopStrategy(turn_analyzer=turn_model)])
    aggregator_parameters = LLMUserAggregatorParams(vad_analyzer=vad, user_turn_strategies=strategies)
    aggregators = LLMContextAggregatorPair(LLMContext(), user_params=aggregator_parameters)
    llm_settings = OpenAILLMService.Settings(
        model="default", system_instruction=PROMPT, temperature=0, max_tokens=60
    )
    stages = [
        transport.input(),
        SharedWhisper(settings=WhisperSTTService.Settings(model=WHISPER, no_speech_prob=0.75)),
        aggregators.user(),
        OpenAILLMService(api_key="unused", base_url=LLM_URL, settings=llm_settings),
        PiperTTSService(
            download_dir=Path(VOICE).parent, settings=PiperTTSService.Settings(voice=Path(VOICE).stem)
        ),
        transport.output(),
        aggregators.assistant(),
    ]
    rates = PipelineParams(audio_in_sample_rate=16_000, audio_out_sample_rate=24_000)
    worker = PipelineWorker(Pipeline(stages), params=rates)

    async def on_pipeline_started(*_: object) -> None:
        await websocket.send_text('{"type": "session.updated"}')

    async def on_client_disconnected(*_: object) -> None:
        await worker.cancel()

    worker.add_event_handler("on_pipeline_started", on_pipeline_started)
    transport.add_event_handler("on_client_disconnected", on_client_disconnected)
    await (runner := WorkerRunner(handle_sigint=False)).add_workers(worker)
    await runner.run()


app = FastAPI()
app.add_api_websocket_route("/v1/realtime", handle_connection)
uvicorn.run(app, host="127.0.0.1", port=int(PORT), log_level="warning")
