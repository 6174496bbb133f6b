"""Parses the command line, dispatches to `commands/`, and turns each error into one line on standard error."""

import argparse
import asyncio
import logging
import math
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from duplexrt import Config, DuplexError, load_config
from duplexrt.config import Compute
from duplexrt.events import ReplyOrigin
from duplexrt.utils.auth import SERVE_TOKEN_ENV_VAR, load_tls_context, validate_bind_address
from duplexrt.utils.memory import translate_oom_error
from duplexrt_tools.bench.scenarios.registry import SCENARIOS
from duplexrt_tools.bench.synthetic_clips import open_clips
from duplexrt_tools.bench.systems import API_KEY_ENV_VAR
from duplexrt_tools.commands import demo, talk
from duplexrt_tools.commands.bench import BenchOptions, prepare_system, run_bench, run_compare
from duplexrt_tools.commands.brain import run_brain
from duplexrt_tools.commands.doctor import run_doctor
from duplexrt_tools.commands.export import ensure_bundle, run_export
from duplexrt_tools.commands.ros import resolve_actions, run_ros
from duplexrt_tools.commands.serve import run_serve

INTERRUPTED_EXIT_CODE = 130


def main() -> int:
    ros_arguments_index = (
        sys.argv.index("--ros-args")
        if sys.argv[1:2] == ["ros"] and "--ros-args" in sys.argv
        else len(sys.argv)
    )
    arguments = _build_parser().parse_args(
        sys.argv[1:ros_arguments_index], argparse.Namespace(ros_arguments=sys.argv[ros_arguments_index:])
    )
    logging.getLogger("duplexrt").addHandler(logging.StreamHandler())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with translate_oom_error(f"`{arguments.command}` command"):
            _dispatch_command(arguments)
    except (KeyboardInterrupt, asyncio.CancelledError):
        # A signal is the normal way to end a live conversation or a server.
        runs_until_stopped = arguments.command in ("brain", "serve", "ros") or (
            arguments.command == "talk" and not arguments.files
        )
        return 0 if runs_until_stopped else INTERRUPTED_EXIT_CODE
    except DuplexError as error:
        return _report_error(str(error))
    except OSError as error:
        return _report_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    return 0


def _dispatch_command(arguments: argparse.Namespace) -> None:
    config = _build_config(arguments)
    # Inputs are checked before a first export, which takes minutes.
    match arguments.command:
        case "export":
            run_export(config, arguments.source, arguments.output, arguments.precision)
        case "talk":
            with talk.spool_pipes(arguments.files) as files:
                talk.check_inputs(config, files, arguments.output)
                ensure_bundle(config)
                _run_until_signal(talk.run_talk(config, files, arguments.output, arguments.tail))
        case "serve":
            token, tls = (
                os.environ.get(SERVE_TOKEN_ENV_VAR, "").strip(),
                load_tls_context(arguments.certificate),
            )
            validate_bind_address(arguments.host, token)
            ensure_bundle(config)
            _run_until_signal(
                run_serve(config, arguments.host, arguments.port, token, tls, arguments.turns_only)
            )
        case "ros":
            actions = resolve_actions(config, arguments.action)
            ensure_bundle(config)
            _run_until_signal(run_ros(config, actions, arguments.ros_arguments))
        case "demo":
            ensure_bundle(config)
            _run_until_signal(demo.run_demo(config, arguments.output))
        case "brain":
            _run_until_signal(
                run_brain(
                    config,
                    arguments.agent,
                    arguments.folder,
                    arguments.host,
                    arguments.port,
                    arguments.allow_changes,
                    arguments.certificate,
                )
            )
        case "doctor":
            if not run_doctor(config, sound=not arguments.no_sound, gguf_path=arguments.gguf):
                raise DuplexError("some checks failed")
        case "bench" if arguments.compare:
            run_compare(arguments.compare, arguments.output)
        case "bench":
            options = msgspec.convert(arguments, BenchOptions, from_attributes=True)
            with open_clips(arguments.clips_directory, config) as clips:
                system = prepare_system(config, clips, options)
                _run_until_signal(run_bench(system, clips, options))


def _run_until_signal(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run `coroutine`. SIGINT and SIGTERM cancel it, so that it closes its files before the process exits."""

    async def run_task() -> None:
        task = asyncio.ensure_future(coroutine)
        for signal_number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
        await task

    asyncio.run(run_task())


def _report_error(message: str) -> int:
    print(f"duplexrt: {message}", file=sys.stderr)
    return 1


def _build_config(arguments: argparse.Namespace) -> Config:
    path = arguments.config or (demo.CONFIG_PATH if arguments.command == "demo" else None)
    config = load_config(path) if path else Config()
    models, devices = config.models, config.devices
    if arguments.profile:
        models = replace(models, profile=arguments.profile, bundle="")
    if arguments.bundle:
        models = replace(models, bundle=str(arguments.bundle))
    if arguments.device:
        devices = replace(devices, compute=arguments.device)
    if arguments.video:
        devices = replace(devices, camera=str(arguments.video))
    greeting = config.greeting if arguments.greeting is None else arguments.greeting
    brain_settings = config.brain if arguments.brain is None else replace(config.brain, url=arguments.brain)
    return replace(config, models=models, devices=devices, greeting=greeting, brain=brain_settings)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("duplexrt", description="A full-duplex voice runtime.")
    parser.add_argument("--version", action="version", version=version("duplexrt"))
    parser.set_defaults(profile=None, bundle=None, device=None, greeting=None, brain=None, video=None)
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(
        name: str, description: str, output_help: str = "", default_output: Path | None = None
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=description, description=description)
        command.add_argument("--config", type=Path, metavar="FILE", help="a TOML config")
        if output_help:
            command.add_argument(
                "-o", "--output", type=Path, default=default_output, metavar="DIR", help=output_help
            )
        if name not in ("export", "brain"):
            models = command.add_mutually_exclusive_group()
            models.add_argument("--profile", metavar="NAME", help="a set of models, exported on first use")
            models.add_argument(
                "--bundle", type=Path, metavar="DIR", help="a bundle directory that export wrote"
            )
            command.add_argument("--device", choices=get_args(Compute), help="where the models run")
        return command

    add_command(
        "demo",
        "play a scripted conversation; needs no microphone",
        "the output directory",
        Path("duplexrt-demo"),
    )

    command = add_command(
        "talk",
        "converse on the microphone and speaker, or with audio files",
        "write recordings to this directory",
    )
    command.add_argument(
        "files", nargs="*", type=Path, metavar="FILE", help="each plays into a fresh conversation"
    )
    command.add_argument(
        "--tail", type=_parse_seconds, default=30.0, metavar="SECONDS", help="maximum silence after each file"
    )
    command.add_argument(
        "--video", type=Path, metavar="PATH", help="a camera, or a video or image file, as visual input"
    )
    _add_conversation_options(command)

    command = add_command("brain", "host a coding agent for devices; the token is in DUPLEXRT_BRAIN_KEY")
    command.add_argument(
        "agent", nargs="*", default=["codex-acp"], help="an ACP agent's command (default: codex-acp)"
    )
    command.add_argument(
        "--folder", type=Path, default=Path(), metavar="DIR", help="the agent's working directory"
    )
    _add_address_options(command, 8766)
    command.add_argument(
        "--allow-changes", action="store_true", help="let it change things, asking the user each time"
    )

    command = add_command(
        "serve", f"serve the kiosk page, /v1/realtime and /turn; beyond loopback, set {SERVE_TOKEN_ENV_VAR}"
    )
    _add_address_options(command, 8000)
    _add_conversation_options(command)
    command.add_argument(
        "--turns-only", action="store_true", help="load only the listener, and serve only /turn"
    )

    command = add_command(
        "ros", "converse on the microphone and speaker as a ROS 2 node; --ros-args may follow"
    )
    _add_conversation_options(command)
    command.add_argument(
        "--action",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "TYPE", "DESCRIPTION"),
        help="an action that the brain may call, with the user's consent",
    )

    command = add_command(
        "export", "turn a profile's models into a bundle", "the bundle directory (default: the cache)"
    )
    command.add_argument("profile", nargs="?", metavar="PROFILE")
    command.add_argument(
        "--from", dest="source", type=Path, metavar="DIR", help="use the checkpoints in this directory"
    )
    command.add_argument(
        "--target", dest="device", choices=get_args(Compute), help="where the bundle will run"
    )
    command.add_argument("--precision", choices=["int4", "int8", "float"], default="int4")

    command = add_command(
        "bench", "measure a voice system's latency and turn-taking", "write reports and recordings here"
    )
    command.add_argument(
        "clips_directory",
        nargs="?",
        type=Path,
        metavar="FOLDER",
        help="labelled clips (default: synthesized ones)",
    )
    command.add_argument("--scenario", nargs="+", choices=[*SCENARIOS, "all"], default=[])
    system = command.add_mutually_exclusive_group()
    system.add_argument(
        "--realtime",
        metavar="URL",
        help=f"measure an OpenAI Realtime server; any key is in {API_KEY_ENV_VAR}",
    )
    system.add_argument(
        "--sound",
        nargs=2,
        metavar=("MICROPHONE", "SPEAKER"),
        help="measure the system connected to these devices",
    )
    system.add_argument(
        "--compare", nargs=2, type=Path, metavar="RUN", help="compare two runs' output directories"
    )
    command.add_argument(
        "--reply-origin",
        choices=get_args(ReplyOrigin),
        help="the origin of every reply, for a system that does not report it",
    )
    command.add_argument("--name", default="", help="the run's name in its reports")
    command.add_argument(
        "--lock-step", action="store_true", help="stop the clock for compute: faster, but understates latency"
    )
    command.add_argument("--every", type=_parse_count, default=1, metavar="N", help="use every Nth clip")

    command = add_command("doctor", "check this machine, its sound devices and the models")
    command.add_argument(
        "--no-sound", action="store_true", help="neither play a sweep nor open the microphone"
    )
    command.add_argument("--gguf", type=Path, metavar="FILE", help="the same LLM, to time in llama.cpp too")
    return parser


def _add_conversation_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--greeting", metavar="TEXT", help="spoken at the start")
    command.add_argument(
        "--brain", metavar="URL", help="http(s)://HOST/v1, or ws(s):// for a `duplexrt brain` host"
    )


def _add_address_options(command: argparse.ArgumentParser, port: int) -> None:
    command.add_argument("--host", default="127.0.0.1", metavar="H")
    command.add_argument("--port", type=_parse_port, default=port, metavar="N")
    command.add_argument("--certificate", type=Path, metavar="PEM", help="with its key, to serve over TLS")


def _make_number_parser(
    number_type: type[float], minimum: float, upper_bound: float, expected: str
) -> Callable[[str], float]:
    """Return an argparse `type` that accepts a `number_type` in the range [minimum, upper_bound)."""

    def parse_number(text: str) -> float:
        with suppress(ValueError):
            if minimum <= (number := number_type(text)) < upper_bound:
                return number
        raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}")

    return parse_number


_parse_seconds = _make_number_parser(float, 0, math.inf, "zero or more seconds")
_parse_port = _make_number_parser(int, 0, 1 << 16, "an integer between 0 and 65535")
_parse_count = _make_number_parser(int, 1, math.inf, "an integer, 1 or more")
