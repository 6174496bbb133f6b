"""Dropped connections, restarted hosts and killed devices, against the real host. `--full-length` runs 100 trials."""

import asyncio
import random
import sys
import threading
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
from helpers.harness import make_silence, open_harness, trim_silence
from peers import find_free_port

from duplexrt import DuplexError, open_assistant
from duplexrt.brain.host.server import serve_brain
from duplexrt.events import BrainChanged, ReplyEnded, TaskEnded, TaskStarted

pytestmark = pytest.mark.slow


class CountingBrain:
    """Waits, calls one device tool, waits again, and answers."""

    def __init__(self):
        self.run_counts, self.delay_s = Counter(), 0.05

    async def run(self, context):
        self.run_counts[context.request.text] += 1
        await asyncio.sleep(self.delay_s)
        result = await context.call_tool("book_table", "{}")
        await asyncio.sleep(self.delay_s)
        context.emit_text("It was stopped." if "Stopped" in result else "It is booked.")

    def release_thread(self, thread_id):
        pass


@asynccontextmanager
async def open_proxy(port):
    """Yield the URL of a proxy for `port`, and a function that aborts its connections with any data in flight."""
    transports = []

    async def copy_stream(reader, writer):
        transports.append(writer.transport)
        with suppress(OSError):
            while data := await reader.read(65_536):
                await asyncio.sleep(0.01)
                writer.write(data)
        writer.close()

    async def relay_connection(reader, writer):
        host_reader, host_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy_stream(reader, host_writer), copy_stream(host_reader, writer))

    def abort_connections():
        while transports:
            transports.pop().abort()

    async with await asyncio.start_server(relay_connection, "127.0.0.1", 0) as server:
        yield f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}", abort_connections
        abort_connections()


async def test_dropped_connection_neither_loses_nor_repeats_task(
    make_brain_config, key, full_length, record_metric
):
    brain, generator, call_counts = CountingBrain(), random.Random(0), Counter()
    trial_count = 100 if full_length else 4

    async def book_table() -> None:
        call_counts[index] += 1
        await asyncio.sleep(0.05)

    async with (
        serve_brain(brain, key, "127.0.0.1", 0) as port,
        open_proxy(port) as (url, abort_connections),
        open_assistant(make_brain_config(url)) as assistant,
        open_harness(assistant) as harness,
    ):
        assistant.add_tool(book_table, safe=True)
        await harness.push_audio(make_silence(1))
        for index in range(trial_count):
            asyncio.get_running_loop().call_later(generator.uniform(0, 0.25), abort_connections)
            harness.conversation.send_text(f"Book a table for {index + 2} people.")
            await harness.wait_until_idle()
            await asyncio.sleep(0.3)
            ended = harness.get_events(TaskEnded)[-1]
            assert harness.get_texts(ReplyEnded)[-1] == ended.summary
            assert (ended.status == "completed") == (ended.summary in ("It is booked.", "Done."))
            assert ended.status != "completed" or call_counts[index] == 1
            harness.conversation.reset()
    record_metric(f"{trial_count} disconnections: {dict(Counter(harness.get_texts(TaskEnded)))}")
    assert list(brain.run_counts.values()) == [1] * trial_count
    assert max(call_counts.values()) == 1


async def test_killed_device_has_spoken_result_or_reports_restart(
    tmp_path, bundle, key, full_length, record_metric
):
    brain, generator, logs = CountingBrain(), random.Random(0), []
    requests = [f"Book a table for {index + 2} people." for index in range(101 if full_length else 2)]
    async with serve_brain(brain, key, "127.0.0.1", 0) as port:
        for request in requests:
            arguments = (
                Path(__file__).with_name("crashing_client.py"),
                f"ws://127.0.0.1:{port}",
                tmp_path / "ledger",
            )
            device = await asyncio.create_subprocess_exec(sys.executable, *arguments, request, stdout=-1)
            startup_log = await device.stdout.readuntil(b"asking\n")
            await asyncio.sleep(generator.uniform(0, 0.7))
            device.kill()
            logs.append((startup_log.decode(), (await device.communicate())[0].decode()))
    outcomes = Counter()
    for request, (_, log), (next_startup_log, _) in zip(requests, logs, logs[1:], strict=False):
        assert max(brain.run_counts[request], log.count("tool called")) <= 1
        assert "booked" not in next_startup_log
        was_spoken = any("reply." in line and "booked" in line for line in log.splitlines())
        has_started = brain.run_counts[request] or "task.started" in log
        outcomes[
            "reported"
            if "restarted" in next_startup_log
            else "spoken"
            if was_spoken
            else "lost"
            if has_started
            else "not started"
        ] += 1
    record_metric(f"{len(requests) - 1} kills: {dict(outcomes)}")
    assert not outcomes["lost"]


async def test_host_outage_is_announced_and_client_reconnects(make_brain_config, key, synthesize_user):
    brain, port, stopped = CountingBrain(), find_free_port(), threading.Event()

    def book_table() -> None:
        pass

    async with (
        open_assistant(make_brain_config(f"ws://127.0.0.1:{port}")) as assistant,
        open_harness(assistant) as harness,
    ):
        assistant.add_tool(book_table, safe=True)
        harness.conversation.on_stop(stopped.set)
        async with serve_brain(brain, key, "127.0.0.1", port):
            brain.delay_s = 99
            harness.conversation.send_text("Book a table for two.")
            await harness.wait_until(lambda: brain.run_counts)
        await harness.wait_until_spoken("lost my connection")
        harness.conversation.send_text("Turn on the lights in the kitchen.")
        await harness.wait_until_spoken("can't reach")
        async with serve_brain(brain, key, "127.0.0.1", port):
            await harness.wait_until_spoken("may not have been finished")
            brain.delay_s = 0
            harness.conversation.reset()
            harness.conversation.send_text("Book a taxi.")
            await harness.wait_until_spoken("It is booked.")
        await harness.push_audio(trim_silence(synthesize_user("Stop!")), make_silence(0.4))
        assert stopped.wait(60)
    assert dict(brain.run_counts) == {"Book a table for two.": 1, "Book a taxi.": 1}
    assert [event.connected for event in harness.get_events(BrainChanged)][:2] == [False, True]
    assert len(harness.get_events(TaskStarted)) == 3


async def test_wrong_token_runs_nothing_and_is_not_logged(make_brain_config, key, caplog):
    caplog.set_level("DEBUG")
    brain = CountingBrain()
    async with (
        serve_brain(brain, "another token altogether", "127.0.0.1", 0) as port,
        open_assistant(make_brain_config(f"ws://127.0.0.1:{port}")) as assistant,
        open_harness(assistant) as harness,
    ):
        harness.conversation.send_text("Book a table for two.")
        await harness.wait_until_spoken("refused my key")
    assert not brain.run_counts
    assert key not in caplog.text


@pytest.mark.parametrize(
    "url", ["localhost:8080", "http://", "http://a:b/", "https://me:secret@127.0.0.1/v1"]
)
async def test_invalid_url_is_rejected_at_startup(make_brain_config, url):
    with pytest.raises(DuplexError, match="the brain's URL") as error_info:
        async with open_assistant(make_brain_config(url)):
            pass
    assert "secret" not in str(error_info.value)
