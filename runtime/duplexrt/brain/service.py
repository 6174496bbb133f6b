"""The resources that an assistant's conversations share: the brain client, its thread, the ledger and the tools."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import platformdirs

from duplexrt.brain.ledger import Ledger
from duplexrt.brain.protocol import Brain
from duplexrt.brain.tools import DeviceTool
from duplexrt.config import BrainSettings
from duplexrt.errors import ConfigError
from duplexrt.utils.auth import is_loopback

CLOSE_TIMEOUT_S = 2


def read_key(settings: BrainSettings) -> str:
    key = os.environ.get(settings.key_variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{settings.key_variable} must contain only printable ASCII characters")
    return key


def create_brain_client(settings: BrainSettings) -> Brain:
    """Return the client for `settings.url`. Clients are imported lazily, to shorten start-up without a brain."""
    try:
        address = urlsplit(settings.url.strip())
        is_valid = address.scheme in ("http", "https", "ws", "wss") and address.hostname and address.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError("the brain's URL must look like http(s)://HOST/v1 or ws(s)://HOST:PORT")
    if address.username or address.query:
        raise ConfigError(
            f"the brain's URL takes no password or query; put the key in {settings.key_variable}"
        )
    key = read_key(settings)
    is_plaintext_remote = address.scheme in ("http", "ws") and not is_loopback(address.hostname or "")
    if key and is_plaintext_remote and not settings.allow_plaintext_key:
        raise ConfigError(
            f"{settings.key_variable} would be sent unencrypted to {address.hostname}; use {address.scheme}s:// "
            "or an SSH tunnel, or set `brain.allow_plaintext_key = true` for a trusted network"
        )
    if address.scheme.startswith("http"):
        from duplexrt.brain.clients.openai_chat import OpenAiChatClient

        return OpenAiChatClient(address.geturl(), key, settings)
    if not key:
        raise ConfigError(f"set {settings.key_variable} to the token of the brain's host")
    from duplexrt.brain.clients.host_client import HostClient

    return HostClient(address.geturl(), key, settings.timeout_s)


class BrainService:
    """Runs the brain client on a dedicated asyncio thread, so a blocked application loop delays no request."""

    def __init__(self, settings: BrainSettings) -> None:
        self.device_tools: dict[str, DeviceTool] = {}
        self.brain = create_brain_client(settings) if settings.url else None
        self._ledger_path = settings.ledger
        self._ledger: Ledger | None = None
        self._ledger_lock = threading.Lock()
        if self.brain:
            self.open_ledger()
        self.connection_observers: set[Callable[[bool], None]] = set()
        self.is_disconnected = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="duplexrt-brain", daemon=True)
        self._thread.start()
        self._connection_future: Future[None] = Future()
        if self.brain:
            connection = self.brain.maintain_connection(self._on_connection_change)
            self._connection_future = self.submit_coroutine(connection)

    @property
    def ledger(self) -> Ledger:
        return self.open_ledger()

    def open_ledger(self) -> Ledger:
        """Return the ledger. An assistant with no brain and no tools never opens it."""
        with self._ledger_lock:
            if not self._ledger:
                default_path = platformdirs.user_state_path("duplexrt") / "ledger.sqlite"
                self._ledger = Ledger(Path(self._ledger_path or default_path))
            return self._ledger

    def submit_coroutine(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call_soon(self, function: Callable[..., None], *arguments: Any) -> None:
        self._loop.call_soon_threadsafe(function, *arguments)

    def close(self) -> None:
        async def shut_down() -> None:
            await asyncio.sleep(0.05)  # lets the client send its last cancellations
            self._connection_future.cancel()
            if pending_tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(pending_tasks, timeout=CLOSE_TIMEOUT_S)
                for task in pending_tasks:  # such as the wait for a hung tool
                    task.cancel()
                await asyncio.wait(pending_tasks, timeout=CLOSE_TIMEOUT_S)

        self.submit_coroutine(shut_down()).result()
        self.call_soon(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._ledger:
            self._ledger.close()

    def _on_connection_change(self, is_connected: bool) -> None:
        self.is_disconnected = not is_connected
        for observer in list(self.connection_observers):
            observer(is_connected)
