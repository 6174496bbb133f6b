"""Wraps OpenAI's Realtime client, and validates every server event against that package's types."""

import asyncio
import base64
from contextlib import asynccontextmanager

import pydantic
from openai import AsyncOpenAI
from openai.types.realtime import RealtimeServerEvent
from server_process import FakeMicrophone, wait_until

SERVER_EVENT_ADAPTER = pydantic.TypeAdapter(RealtimeServerEvent)


class ValidatingClient:
    def __init__(self, connection):
        self.connection, self.event_log = connection, []

    def get_events(self, event_type):
        return [event for event in self.event_log if event.type == event_type]

    def join_deltas(self, event_type):
        return "".join(event.delta for event in self.get_events(event_type))

    async def wait_for_event(self, event_type, count=1):
        """Wait for `count` events of `event_type`, and return the last of those."""
        await wait_until(lambda: len(self.get_events(event_type)) >= count)
        return self.get_events(event_type)[count - 1]

    async def append_audio(self, pcm):
        await self.connection.input_audio_buffer.append(audio=base64.b64encode(pcm).decode())

    def open_microphone(self):
        return FakeMicrophone(self.append_audio)

    async def send_text(self, text, **response_config):
        content = [{"type": "input_text", "text": text}]
        await self.connection.conversation.item.create(
            item={"type": "message", "role": "user", "content": content}
        )
        await self.connection.response.create(response=response_config)

    async def request_text_reply(self, text):
        count = len(self.get_events("response.done"))
        await self.send_text(text, output_modalities=["text"])
        return (await self.wait_for_event("response.done", count + 1)).response.output[0].content[0].text

    async def receive_events(self):
        while True:
            self.event_log.append(SERVER_EVENT_ADAPTER.validate_json(await self.connection.recv_bytes()))


@asynccontextmanager
async def connect_client(server, api_key="unused"):
    async with (
        AsyncOpenAI(base_url=f"{server.url}/v1", api_key=api_key) as openai,
        openai.realtime.connect(model="gpt-realtime") as connection,
    ):
        client = ValidatingClient(connection)
        receive_task = asyncio.create_task(client.receive_events())
        try:
            yield client
        finally:
            assert receive_task.cancel(), str(receive_task.exception())[:500]
