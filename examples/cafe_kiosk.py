"""A cafe's kiosk, which takes an order through a tool: `python examples/cafe_kiosk.py [BRAIN_URL [PORT]]`.

It needs no brain and no network. BRAIN_URL may be empty.
"""

import asyncio
import sys
from typing import Annotated, Literal

from msgspec import Meta

from duplexrt import Config, open_assistant, serving
from duplexrt.config import BrainSettings, Serve

PRICES = {"coffee": 2.5, "hot chocolate": 3.5, "tea": 2.0}


def place_order(
    drink: Literal["coffee", "hot chocolate", "tea"], count: Annotated[int, Meta(ge=1, le=10)] = 1
) -> str:
    """Send an order to the counter."""
    print(f"Order: {count} x {drink}", flush=True)
    return f"Ordered. It comes to ${count * PRICES[drink]:.2f}, to be paid at the counter."


async def main(brain_url: str = "", port: str = "8000") -> None:
    config = Config(
        persona="You take orders at the Corner Cafe.",
        facts=(*(f"One {drink} costs ${price:.2f}." for drink, price in PRICES.items()), "We close at 6pm."),
        brain=BrainSettings(url=brain_url),
        serve=Serve(title="Corner Cafe"),
    )
    async with open_assistant(config) as assistant, serving(assistant, port=int(port)) as bound_port:
        assistant.add_tool(place_order)  # each call waits for the customer's yes, or their tap on Allow
        print(f"Open http://127.0.0.1:{bound_port}/", flush=True)
        await asyncio.Future()


asyncio.run(main(*sys.argv[1:]))
