"""Measures Pipecat and then duplexrt, with the same models, clips and bench.

usage: side_by_side.py (CLIPS | --open-questions) OUTPUT_DIRECTORY [BENCH_OPTION...]

--open-questions synthesizes questions to which both systems generate the reply. OUTPUT_DIRECTORY caches the converted
models, and gets a new subdirectory for each run.
"""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import peer_models
import psutil
from timing import ENGINE, read_peak_resident_mb

from duplexrt import Config
from duplexrt_tools.bench.clips import read_clips
from duplexrt_tools.bench.synthetic_clips import write_synthetic_clips
from duplexrt_tools.commands.export import ensure_bundle

DUPLEXRT = [sys.executable, "-m", "duplexrt_tools"]
STARTUP_COUNT = 5
OPEN_QUESTIONS = (
    "Why is the sky blue?",
    "How do bees make honey?",
    "Who wrote Pride and Prejudice?",
    "What is the capital of Portugal?",
    "Why do cats purr?",
    "What causes thunder?",
    "How do plants get their energy?",
    "What is the largest ocean?",
    "Why do leaves change color in the autumn?",
    "Who painted the Mona Lisa?",
    "What do pandas eat?",
    "How does a rainbow form?",
    "What language is spoken in Brazil?",
    "Why is the sea salty?",
    "What is a black hole?",
    "Where do penguins live?",
    "What is cheese made from?",
    "Why do birds fly south in the winter?",
    "Which planet is closest to the sun?",
    "What makes bread rise?",
)

Command = list[object]


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port: int = server.getsockname()[1]
    return port


@contextmanager
def run_servers(servers: dict[int, Command]) -> Iterator[tuple[float, list[psutil.Popen]]]:
    """Start a command for each port. Yield the seconds until every port was open, and the processes."""
    with ExitStack() as stack:
        start_s, processes = time.perf_counter(), []
        for command in servers.values():
            processes.append(
                stack.enter_context(
                    psutil.Popen(
                        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                    )
                )
            )
            stack.callback(processes[-1].kill)
        for port, process in zip(servers, processes, strict=True):
            while not any(connection.laddr.port == port for connection in process.net_connections()):
                if process.poll() is not None:
                    sys.exit(f"This failed to start: {' '.join(process.args)}")
                time.sleep(0.02)
        yield time.perf_counter() - start_s, processes


def measure_startup(systems: dict[str, dict[int, Command]]) -> None:
    """Print each system's median start-up time. Runs alternate, because the machine's speed drifts."""
    times_s: dict[str, list[float]] = {name: [] for name in systems}
    for name in [*systems] * STARTUP_COUNT:
        with run_servers(systems[name]) as (ready_s, _):
            times_s[name].append(ready_s)
    for name, starts_s in times_s.items():
        print(f"{name} is ready after {median(starts_s):.1f} s", flush=True)


def build_server_commands(output_directory: Path) -> dict[str, dict[int, Command]]:
    """Return each system's commands by port, the Realtime server's first. Converts the peer's models on first use."""
    duplexrt_port, pipecat_port, llm_port = (find_free_port() for _ in range(3))
    threads = ["--n_threads", ENGINE.threads, "--n_threads_batch", ENGINE.threads]
    models = (
        peer_models.convert_whisper(output_directory),
        peer_models.download_checkpoint("voice"),
        f"http://127.0.0.1:{llm_port}/v1",
    )
    llama_options = [
        "--model",
        peer_models.convert_llm(output_directory),
        "--n_ctx",
        1024,
        "--logits_all",
        False,
        *threads,
    ]
    pipecat_server = Path(__file__).with_name("pipecat_server.py")
    llama_server = [sys.executable, "-m", "llama_cpp.server", "--host", "127.0.0.1", "--port", llm_port]
    return {
        "Pipecat": {
            pipecat_port: [sys.executable, pipecat_server, pipecat_port, *models],
            llm_port: [*llama_server, *llama_options],
        },
        "duplexrt": {duplexrt_port: [*DUPLEXRT, "serve", "--port", duplexrt_port]},
    }


def run_bench_command(*arguments: object, stdout: int | None = None) -> None:
    subprocess.run([*DUPLEXRT, "bench", *map(str, arguments)], check=True, stdout=stdout)


def main(clips: str, output_directory: Path, bench_options: list[str]) -> None:
    ensure_bundle(Config())
    (run_directory := output_directory / time.strftime("run-%Y%m%d-%H%M%S")).mkdir(parents=True)
    clips_directory = Path(clips)
    if clips == "--open-questions":
        (clips_directory := run_directory / "clips").mkdir()
        write_synthetic_clips(clips_directory, {"complete": OPEN_QUESTIONS}, Config())
    read_clips(clips_directory)  # fails before the slow steps if there are no clips
    systems = build_server_commands(output_directory)
    measure_startup(systems)
    for name, servers in systems.items():
        with run_servers(servers) as (_, processes):
            system_options = ["--realtime", f"ws://127.0.0.1:{next(iter(servers))}/v1/realtime"]
            if name == "Pipecat":  # Its LLM writes every reply. duplexrt reports the origin of each.
                system_options += ["--reply-origin", "generated"]
            run_bench_command(*system_options, "--every", 99, stdout=subprocess.DEVNULL)  # warm-up
            run_bench_command(clips_directory, *system_options, "-o", run_directory / name, *bench_options)
            process_tree = [member for process in processes for member in (process, *process.children())]
            peak_mb = sum(read_peak_resident_mb(member.pid) for member in process_tree)
            print(f"Peak memory of {name}: {peak_mb:.0f} MB", flush=True)
    run_bench_command("--compare", run_directory / "duplexrt", run_directory / "Pipecat", "-o", run_directory)
    print(f"The reports are in {run_directory}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
