"""Runs each step of the GPU check in its own process, since a CUDA error or a crash ends the whole process."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

SKIP_EXIT_CODE = 77
MAX_OUTPUT_LINES = 60  # For each step in the report.

StepStatus = Literal["ok", "skipped", "FAIL"]


class StepResult(NamedTuple):
    name: str
    status: StepStatus
    duration_s: float
    output: str


def skip_step(reason: str) -> NoReturn:
    """Exit the current step's process, marking the step as skipped."""
    print(reason)
    sys.exit(SKIP_EXIT_CODE)


class StepRunner:
    def __init__(self, report_path: Path, environment: Mapping[str, str], timeout_s: float) -> None:
        self._report_path = report_path
        self._environment = {**environment, "PYTHONUNBUFFERED": "1"}
        self._timeout_s = timeout_s
        self._results: list[StepResult] = []
        self._write_report()  # An unwritable path fails before any step.

    def run_step(self, name: str, *python_arguments: str | Path, skip_message: str = "") -> StepStatus:
        """Run Python with `python_arguments`. A failure whose output contains `skip_message` counts as a skip."""
        print(f"== {name}", flush=True)
        start_s = time.monotonic()
        exit_code, output = self._run_process([sys.executable, *python_arguments])
        status: StepStatus = "FAIL"
        if exit_code == 0:
            status = "ok"
        elif exit_code == SKIP_EXIT_CODE or (skip_message and skip_message in output):
            status = "skipped"
        elif exit_code < 0:
            output += f"\nThe process was ended by {signal.Signals(-exit_code).name}."
        output = "\n".join(output.strip().splitlines()[-MAX_OUTPUT_LINES:]).replace(str(Path.home()), "~")
        print(output, flush=True)
        self._results.append(StepResult(name, status, time.monotonic() - start_s, output))
        self._write_report()  # After every step, so that an interrupted run leaves a report.
        return status

    @property
    def last_output_line(self) -> str:
        return self._results[-1].output.rpartition("\n")[2]

    def print_summary(self) -> int | str:
        """Return the argument for `sys.exit`."""
        print(f"\n{self._format_table()}\n\nWrote {self._report_path}")
        if all(
            result.status == "skipped" for result in self._results if result.name not in ("wheels", "build")
        ):
            return "Nothing was checked; the report gives the reason for each step."
        return int(any(result.status == "FAIL" for result in self._results))

    def _run_process(self, command: list[str | Path]) -> tuple[int, str]:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                command, stdout=log, stderr=log, env=self._environment, start_new_session=True
            )
            timeout_message = ""
            try:
                process.wait(self._timeout_s)
            except subprocess.TimeoutExpired:
                timeout_message = f"\nThe step timed out after {self._timeout_s:g} s."
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            exit_code = process.wait()
            log.seek(0)
            return exit_code, log.read() + timeout_message

    def _format_table(self) -> str:
        rows = [f"| {result.name} | {result.status} | {result.duration_s:.0f} |" for result in self._results]
        return "\n".join(["| Step | Status | Seconds |", "| --- | --- | --- |", *rows])

    def _write_report(self) -> None:
        sections = [
            f"## {result.name}: {result.status}\n\n```\n{result.output}\n```" for result in self._results
        ]
        title = f"# duplexrt GPU check, {time.strftime('%Y-%m-%d')}"
        self._report_path.write_text(
            "\n\n".join([title, self._format_table(), *sections]) + "\n", encoding="utf-8"
        )
