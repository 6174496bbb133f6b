"""Pipecat's Realtime service, in a pipeline."""

import asyncio

from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.workers.runner import WorkerRunner
from server_process import LONG_FACT, LONG_QUESTION, SHORT_FACT, SHORT_QUESTION, FakeMicrophone, wait_until


class FrameRecorder(FrameProcessor):
    def __init__(self):
        super().__init__()
        self.frames = []

    def get_frames(self, frame_type):
        return [frame for frame in self.frames if isinstance(frame, frame_type)]

    @property
    def spoken_text(self):
        return "".join(frame.text for frame in self.get_frames(frames.TTSTextFrame))

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        self.frames.append(frame)
        await self.push_frame(frame, direction)


async def test_pipecat_pipeline_receives_transcripts_and_barge_in(server, synthesize_user):
    audio_input = events.AudioInput(
        transcription=events.InputAudioTranscription(),
        turn_detection=events.SemanticTurnDetection(),
        noise_reduction=events.InputAudioNoiseReduction(type="near_field"),
    )
    properties = events.SessionProperties(audio=events.AudioConfiguration(input=audio_input))
    settings = OpenAIRealtimeLLMService.Settings(
        system_instruction="You are a guide.", session_properties=properties
    )
    service = OpenAIRealtimeLLMService(api_key="unused", base_url=server.realtime_url, settings=settings)
    aggregators = LLMContextAggregatorPair(LLMContext([{"role": "user", "content": SHORT_QUESTION}]))
    upstream, downstream = FrameRecorder(), FrameRecorder()
    worker = PipelineWorker(
        Pipeline([aggregators.user(), upstream, service, downstream, aggregators.assistant()])
    )
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    runner_task = asyncio.ensure_future(runner.run())
    try:
        await worker.queue_frame(frames.LLMRunFrame())
        async with FakeMicrophone(
            lambda pcm: worker.queue_frame(frames.InputAudioRawFrame(pcm, 24_000, 1))
        ) as microphone:
            await wait_until(lambda: downstream.get_frames(frames.TTSStoppedFrame))
            microphone.queue_speech(synthesize_user(LONG_QUESTION))
            await wait_until(lambda: "paintings" in downstream.spoken_text)
            interruption_count = len(downstream.get_frames(frames.InterruptionFrame))
            microphone.queue_speech(synthesize_user(SHORT_QUESTION))
            await wait_until(lambda: downstream.spoken_text.count(SHORT_FACT) == 2)
    finally:
        await worker.cancel()
        await runner_task
    assert [frame.text for frame in upstream.get_frames(frames.TranscriptionFrame)] == [
        LONG_QUESTION,
        SHORT_QUESTION,
    ]
    assert len(downstream.get_frames(frames.InterruptionFrame)) > interruption_count
    assert LONG_FACT not in downstream.spoken_text
    assert downstream.get_frames(frames.TTSAudioRawFrame)
    assert not upstream.get_frames(frames.ErrorFrame)
