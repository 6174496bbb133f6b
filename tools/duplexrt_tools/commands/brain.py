"""`duplexrt brain`: hosts a coding agent for devices."""

import asyncio
import os
import shutil
from pathlib import Path

from duplexrt import Config, DuplexError
from duplexrt.brain.service import read_key
from duplexrt.utils.auth import MIN_TOKEN_CHARACTERS, load_tls_context


async def run_brain(
    config: Config,
    command: list[str],
    working_directory: Path,
    host: str,
    port: int,
    allow_changes: bool,
    certificate: Path | None,
) -> None:
    try:
        from duplexrt.brain.host.acp_agent import AcpAgent
        from duplexrt.brain.host.server import serve_brain
    except ImportError as error:
        raise DuplexError(
            f"the host needs the `brain` extra: run `tools/install.sh brain` ({error})"
        ) from error
    key_variable = config.brain.key_variable
    if len(token := read_key(config.brain)) < MIN_TOKEN_CHARACTERS:
        raise DuplexError(
            f"set {key_variable} to a token of {MIN_TOKEN_CHARACTERS} or more characters, here and on the device"
        )
    if not (executable := shutil.which(command[0])):
        raise DuplexError(f"the agent `{command[0]}` is not on the PATH; see docs/brain.md")
    if not working_directory.is_dir():
        raise DuplexError(f"--folder {working_directory} is not a directory")
    tls = load_tls_context(certificate)
    environment = {name: value for name, value in os.environ.items() if name != key_variable}
    agent = AcpAgent(
        [str(Path(executable).absolute()), *command[1:]], working_directory, environment, allow_changes
    )
    try:
        async with agent.open_process(), serve_brain(agent, token, host, port, tls) as port:
            access = "asks before each change" if allow_changes else "is read-only"
            scheme = "wss" if tls else "ws"
            print(f"Listening at {scheme}://{host}:{port}. The agent {access}.", flush=True)
            await asyncio.Future()
    except (ConnectionError, asyncio.TimeoutError) as error:
        raise DuplexError(f"the agent `{command[0]}` did not answer as an ACP agent: {error!r}") from error
