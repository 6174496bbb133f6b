"""A robot that can be told to stop in the middle of a drive: `python examples/robot.py [BRAIN_URL]`."""

import asyncio
import sys
from typing import Annotated

from msgspec import Meta

from duplexrt import Config, events, open_assistant
from duplexrt.config import BrainSettings

METRES_PER_SECOND = 0.25


async def drive(metres: Annotated[float, Meta(ge=-25, le=25)]) -> str:
    """Drive in a straight line. Negative metres go backward."""
    print("Motors on", flush=True)
    try:
        await asyncio.sleep(abs(metres) / METRES_PER_SECOND)  # "stop" cancels it here
    finally:
        print("Motors off", flush=True)
    return "Arrived."


async def main(brain_url: str = "") -> None:
    config = Config(persona="You are a delivery robot.", brain=BrainSettings(url=brain_url))
    async with open_assistant(config) as assistant, assistant.talk() as conversation:
        assistant.add_tool(drive, safe=True, deadline_s=120)
        print("Try: drive forward five metres", flush=True)
        async for event in conversation:
            if isinstance(event, events.UserTurn | events.ReplyEnded):
                print(event.text, flush=True)


asyncio.run(main(*sys.argv[1:]))
