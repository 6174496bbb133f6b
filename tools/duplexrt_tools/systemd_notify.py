"""Sends readiness and watchdog notifications to systemd."""

import asyncio
import os
import socket

from duplexrt import Assistant, Conversation

WATCHDOG_INTERVAL_S = 1.0


async def report_health(service: Conversation | Assistant) -> None:
    """Notify systemd until cancelled. Returns at once if `NOTIFY_SOCKET` is not set."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    address = "\0" + address[1:] if address.startswith("@") else address
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.sendto(b"READY=1", address)
        while True:
            await asyncio.sleep(WATCHDOG_INTERVAL_S)
            notify_socket.sendto(
                b"WATCHDOG=1\nSTATUS=Listening"
                if service.healthy
                else b"STATUS=No audio is flowing, or a model hangs",
                address,
            )
