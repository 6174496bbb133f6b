"""A device that takes one request, prints its events, and runs until it is killed."""

import asyncio
import sys

import numpy as np

from duplexrt import Config, open_assistant
from duplexrt.config import BrainSettings


async def main(url, ledger_path, request):
    def book_table() -> None:
        print("tool called", flush=True)

    async def print_events():
        async for event in conversation:
            print(event.to_json(), flush=True)

    async def process_until(condition):
        while not condition():
            await conversation.process(np.zeros(320, np.float32))
            await asyncio.sleep(0.002)

    settings = BrainSettings(url=url, ledger=ledger_path)
    async with open_assistant(Config(brain=settings)) as assistant:
        assistant.add_tool(book_table, safe=True)
        async with assistant.conversation() as conversation:
            printing_task = asyncio.ensure_future(print_events())
            await process_until(lambda: not conversation.busy)
            print("asking", flush=True)
            conversation.send_text(request)
            await process_until(printing_task.done)


asyncio.run(main(*sys.argv[1:]))
