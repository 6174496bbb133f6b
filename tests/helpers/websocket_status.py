"""Reports how a WebSocket server answers a handshake."""

from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus


async def get_handshake_status(url, **connect_options):
    """Return the HTTP status of a WebSocket handshake with `url`, which is 101 on success."""
    try:
        async with connect(url, **connect_options):
            return 101
    except InvalidStatus as error:
        return error.response.status_code
