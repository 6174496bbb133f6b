"""The Realtime protocol, through OpenAI's client."""

import asyncio
import base64
import io
import json
import re

import httpx
import numpy as np
from helpers.fake_openai import make_text_response, make_tool_call_response
from helpers.harness import trim_silence
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from realtime_client import connect_client
from server_process import LONG_FACT, LONG_QUESTION, SHORT_FACT, SHORT_QUESTION, encode_pcm, wait_until

from duplexrt.audio.resample import resample_audio
from duplexrt.models.whisper import Whisper, WhisperStream

TRANSCRIPTION_COMPLETED = "conversation.item.input_audio_transcription.completed"
SPEECH_STARTED = "input_audio_buffer.speech_started"
TRANSCRIPT_DELTA = "response.output_audio_transcript.delta"
MANUAL_TURNS_SESSION = {"type": "realtime", "audio": {"input": {"turn_detection": None}}}


def get_transcript(done):
    return done.response.output[0].content[0].transcript


async def test_response_continues_after_backchannel_and_is_cancelled_by_barge_in(
    server, synthesize_user, bundle, engine
):
    async with connect_client(server) as client, client.open_microphone() as microphone:
        microphone.queue_speech(synthesize_user(LONG_QUESTION))
        await client.wait_for_event(TRANSCRIPT_DELTA, 5)
        microphone.queue_speech(trim_silence(synthesize_user("Okay.")))
        await client.wait_for_event(TRANSCRIPT_DELTA, 15)
        assert len(client.get_events(SPEECH_STARTED)) == 1
        microphone.queue_speech(synthesize_user(SHORT_QUESTION))
        first, second = [await client.wait_for_event("response.done", count) for count in (1, 2)]
    assert [event.transcript for event in client.get_events(TRANSCRIPTION_COMPLETED)] == [
        LONG_QUESTION,
        SHORT_QUESTION,
    ]
    assert client.event_log.index(client.get_events(SPEECH_STARTED)[1]) < client.event_log.index(first)
    assert (first.response.status, first.response.status_details.reason) == ("cancelled", "turn_detected")
    assert LONG_FACT.startswith(get_transcript(first)) and len(get_transcript(first)) < len(LONG_FACT)
    assert (second.response.status, get_transcript(second)) == ("completed", SHORT_FACT)
    deltas = [
        event
        for event in client.get_events("response.output_audio.delta")
        if event.response_id == second.response.id
    ]
    audio = np.frombuffer(b"".join(base64.b64decode(event.delta) for event in deltas), np.int16) / np.float32(
        32768
    )
    asr_result = WhisperStream(Whisper(engine, bundle.get_model_directory("recogniser")), "en").transcribe(
        resample_audio(audio, 24_000, 16_000)
    )
    assert "every day" in asr_result.text
    assert not client.get_events("error")

    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    metrics = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert (
        metrics["duplexrt_stage_seconds_count", "transcript"]
        == metrics["duplexrt_response_seconds_count",]
        >= 2
    )
    assert metrics["duplexrt_replies_total", "true"] >= 1
    assert {"user.turn", "reply.ended"} <= {record["type"] for record in server.log_records}
    assert "museum" not in json.dumps(server.log_records)


async def test_audio_committed_in_one_message_gets_one_response(server, synthesize_user):
    async with connect_client(server) as client:
        await client.append_audio(encode_pcm(synthesize_user(SHORT_QUESTION)))
        await client.connection.input_audio_buffer.commit()
        await client.connection.response.create()
        assert get_transcript(await client.wait_for_event("response.done")) == SHORT_FACT
    assert (len(client.get_events("response.created")), client.get_events("error")) == (1, [])


async def test_null_turn_detection_disables_automatic_response_and_barge_in(server, synthesize_user):
    async with connect_client(server) as client:
        buffer = client.connection.input_audio_buffer
        await client.connection.session.update(session=MANUAL_TURNS_SESSION)
        await client.append_audio(encode_pcm(synthesize_user("This is not meant for you.")))
        await buffer.clear()
        await client.append_audio(encode_pcm(synthesize_user(SHORT_QUESTION)))
        await buffer.commit()
        assert (await client.wait_for_event(TRANSCRIPTION_COMPLETED)).transcript == SHORT_QUESTION
        await asyncio.sleep(1)
        assert not client.get_events("response.created")
        await client.connection.response.create()
        await client.wait_for_event(TRANSCRIPT_DELTA)
        await client.append_audio(encode_pcm(synthesize_user("Stop talking right now please.")))
        assert get_transcript(await client.wait_for_event("response.done")) == SHORT_FACT
    assert not client.get_events("error")


async def test_brain_prompt_contains_instructions_history_and_truncated_reply(server, brain):
    brain.script = lambda _: make_text_response("It is booked.")
    async with connect_client(server) as client:
        items = client.connection.conversation.item
        await client.connection.session.update(session={"type": "realtime", "instructions": "You are Ada."})
        content = [{"type": "output_text", "text": "Welcome back."}]
        await items.create(item={"type": "message", "role": "assistant", "content": content})
        await client.send_text(LONG_QUESTION)
        item_id = (await client.wait_for_event(TRANSCRIPT_DELTA, 10)).item_id
        await client.connection.response.cancel()
        assert (
            await client.wait_for_event("response.done")
        ).response.status_details.reason == "client_cancelled"
        await items.truncate(item_id=item_id, content_index=0, audio_end_ms=1200)
        await items.retrieve(item_id=item_id)
        truncated_text = (
            (await client.wait_for_event("conversation.item.retrieved")).item.content[0].transcript
        )
        await client.request_text_reply("Book a table for two.")
        await wait_until(lambda: "booked" in client.join_deltas("response.output_text.delta"))
    system_prompt = brain.requests[-1]["messages"][0]["content"]
    assert 1 <= len(truncated_text.split()) <= 6 and LONG_FACT.startswith(truncated_text)
    assert (
        system_prompt.startswith("You are Ada.")
        and "Welcome back." in system_prompt
        and f'"{truncated_text}"' in system_prompt
    )


async def test_instructions_apply_to_local_llm_of_own_session_only(server):
    async with connect_client(server) as first, connect_client(server) as second:
        await first.connection.session.update(
            session={"type": "realtime", "instructions": "Your name is Marigold."}
        )
        assert [
            "Marigold" in await client.request_text_reply("What is your name?") for client in (first, second)
        ] == [
            True,
            False,
        ]


async def test_brain_tool_call_is_forwarded_to_client(server, brain):
    def script(body):
        last = body["messages"][-1]
        return (
            make_text_response(last["content"])
            if last["role"] == "tool"
            else make_tool_call_response("weather", city="Oslo")
        )

    brain.script = script
    tool = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
    async with connect_client(server) as client:
        await client.connection.session.update(session={"type": "realtime", "tools": [tool]})
        await client.send_text("Look up the weather in Oslo.")
        call = await client.wait_for_event("response.function_call_arguments.done")
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
        output = {"type": "function_call_output", "call_id": call.call_id, "output": "It is snowing."}
        await client.connection.conversation.item.create(item=output)
        await wait_until(lambda: "snowing" in client.join_deltas(TRANSCRIPT_DELTA))
        await wait_until(lambda: client.event_log[-1].type == "response.done")
        count = len(client.get_events("response.done"))
        await client.connection.response.create()  # Some clients send this only after the reply ends.
        assert not (await client.wait_for_event("response.done", count + 1)).response.output
    assert not client.get_events("error")


async def test_unsupported_event_returns_error_with_param_and_keeps_session(server):
    def build_update(**session):
        return {"type": "session.update", "session": {"instructions": "Changed."} | session}

    recording = {"type": "message", "role": "user", "content": [{"type": "input_audio"}]}
    cases = [
        (
            build_update(audio={"input": {"format": {"type": "audio/pcmu"}}}),
            "session.audio.input.format.type",
        ),
        (build_update(audio={"output": {"speed": 1.5}}), "session.audio.output.speed"),
        (
            build_update(audio={"input": {"transcription": {"language": "fr"}}}),
            "session.audio.input.transcription.language",
        ),
        (build_update(temperature=1), "session.temperature"),
        ({"type": "conversation.item.create", "item": recording}, "item.content[0].type"),
        ({"type": "conversation.item.delete", "item_id": "x"}, "type"),
        ({"type": "conversation.item.truncate", "item_id": "x", "audio_end_ms": 0}, "item_id"),
        ({"type": "input_audio_buffer.append", "audio": "AA=="}, "audio"),
        ({"type": "input_audio_buffer.commit"}, None),
        ({"type": "response.cancel"}, None),
    ]
    async with connect_client(server) as client:
        for index, (event, param) in enumerate(cases, 1):
            await client.connection.send(event | {"event_id": str(index)})
            error = (await client.wait_for_event("error", index)).error
            assert (error.param, error.event_id) == (param, str(index))
        await client.connection.session.update(
            session={"type": "realtime", "audio": {"output": {"voice": "marin"}}}
        )
        session = (await client.wait_for_event("session.updated")).session
    assert (session.instructions, session.audio.output.voice) == ("", "en_US-ljspeech-medium")


async def test_image_item_sets_frame_from_data_uri_only(server, brain):
    brain.script = lambda _: make_text_response("Done.")
    Image.new("RGB", (64, 48), "red").save(image_file := io.BytesIO(), "PNG")
    urls = (
        brain.url,
        "data:image/png;base64,AAAA",
        f"data:image/png;base64,{base64.b64encode(image_file.getvalue()).decode()}",
    )
    async with connect_client(server) as client:
        for url in urls:
            content = [{"type": "input_image", "image_url": url, "detail": "auto"}]
            await client.connection.conversation.item.create(
                item={"type": "message", "role": "user", "content": content}
            )
        assert await client.request_text_reply("Please order another one of these.") == "Done."
    assert [
        re.search("data URI|not one of", event.error.message)[0] for event in client.get_events("error")
    ] == [
        "data URI",
        "not one of",
    ]
    assert len(brain.requests[-1]["messages"][-1]["content"]) == 2
