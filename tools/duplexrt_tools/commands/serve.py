"""`duplexrt serve`: the kiosk page, the Realtime protocol and the turn service."""

import asyncio
import logging
import ssl

import msgspec

from duplexrt import Config, open_assistant, serving
from duplexrt.server import metrics
from duplexrt_tools.systemd_notify import report_health


class _JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if record.name == metrics.log.name:
            return record.getMessage()
        line = {
            "time": round(record.created, 3),
            "type": record.levelname.lower(),
            "message": super().format(record),
        }
        return msgspec.json.encode(line).decode()


async def run_serve(
    config: Config, host: str, port: int, token: str, tls: ssl.SSLContext | None, turns_only: bool
) -> None:
    metrics.log.setLevel(logging.INFO)
    for handler in logging.getLogger("duplexrt").handlers:
        handler.setFormatter(_JsonLinesFormatter())
    async with (
        open_assistant(config, silent=turns_only) as assistant,
        serving(assistant, host, port, token, tls) as port,
    ):
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        http_scheme, websocket_scheme = ("https", "wss") if tls else ("http", "ws")
        if not turns_only:
            fragment = "#token=TOKEN" if token else ""
            print(f"Page:     {http_scheme}://{address}/{fragment}")
            print(f"Realtime: {websocket_scheme}://{address}/v1/realtime")
        print(f"Turns:    {websocket_scheme}://{address}/turn", flush=True)
        await report_health(assistant)
        await asyncio.Future()
