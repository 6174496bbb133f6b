"""Runs scenarios, prints each metric as it is measured, and writes or compares reports."""

import os
import platform
import re
import time
from pathlib import Path

import msgspec
from rich.table import Table

from duplexrt import DuplexError
from duplexrt_tools.bench import html_report
from duplexrt_tools.bench.clips import is_full_duplex_bench_clip
from duplexrt_tools.bench.context import (
    HTML_REPORT_FILE,
    REPORT_FILE,
    TRACE_FILE,
    BenchContext,
    MissingClipsError,
)
from duplexrt_tools.bench.metrics import FORMAT_VERSION, POOLED_NOTE, BenchReport, format_interval
from duplexrt_tools.bench.scenarios.registry import BLACK_BOX_SCENARIOS, SCENARIOS
from duplexrt_tools.bench.systems import LocalSystem
from duplexrt_tools.commands.doctor import get_power_mode
from duplexrt_tools.output_files import reserve_output_path
from duplexrt_tools.terminal_view import console


async def run_scenarios(context: BenchContext, scenario_names: list[str], run_name: str) -> None:
    """Run the scenarios and print each metric. The reports are written even if a later scenario fails."""
    output_directory = context.output_directory
    if output_directory and not run_name:
        run_name = output_directory.resolve().name
    report = BenchReport(
        run_name, context.system.description, describe_machine(), time.strftime("%Y-%m-%d %H:%M"), {}
    )
    console.print(f"{report.system}\n{report.machine}", soft_wrap=True)
    try:
        for name in _select_scenarios(scenario_names, context):
            console.print(f"{name:<50} {'':<36} 95% interval", style="bold", soft_wrap=True)
            try:
                async for metric in SCENARIOS[name](context):
                    report.scenarios.setdefault(name, []).append(metric)
                    console.print(
                        f"  {metric.name:<48} {metric.text:<36} {format_interval(metric)}", soft_wrap=True
                    )
            except MissingClipsError as error:
                if "all" not in scenario_names:
                    raise
                console.print(f"  skipped: {error}", soft_wrap=True)
    finally:
        if output_directory and report.scenarios:
            contents = {
                REPORT_FILE: msgspec.json.format(msgspec.json.encode(report)),
                TRACE_FILE: context.trace.to_json(f"{report.system}; {report.machine}"),
            }
            for file_name, content in contents.items():
                reserve_output_path(output_directory / file_name).write_bytes(content)
            _write_html(output_directory / HTML_REPORT_FILE, [report])


def compare_reports(paths: list[Path], output_directory: Path | None) -> None:
    reports = [read_report(path / REPORT_FILE if path.is_dir() else path) for path in paths]
    for report in reports:
        console.print(f"{report.name}: {report.system}; {report.machine}", soft_wrap=True)
    heading, *rows = html_report.build_table(reports)
    table = Table(*heading, box=None)
    for row in rows:
        table.add_row(*row)
    console.print(table)
    console.print(POOLED_NOTE, style="dim", soft_wrap=True)
    if output_directory:
        _write_html(output_directory / "comparison.html", reports)


def _write_html(path: Path, reports: list[BenchReport]) -> None:
    page = html_report.render_html(reports)
    reserve_output_path(path).write_text(page, encoding="utf-8")


def describe_machine() -> str:
    board_path = Path("/proc/device-tree/model")
    names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    processor = (
        board_path.read_text().strip("\0") if board_path.exists() else next(iter(names), platform.machine())
    )
    return ", ".join(filter(None, [processor, f"{len(os.sched_getaffinity(0))} cores", get_power_mode()]))


def _select_scenarios(names: list[str], context: BenchContext) -> list[str]:
    is_local = isinstance(context.system, LocalSystem)
    supported = SCENARIOS if is_local else BLACK_BOX_SCENARIOS
    if "all" in names:
        return [name for name in supported if not (name == "serve" and context.local_system.lock_step)]
    if unsupported := [name for name in names if name not in supported]:
        raise DuplexError(
            f"`{unsupported[0]}` runs only on duplexrt itself, with neither --realtime nor --sound"
        )
    if names:
        return list(dict.fromkeys(names))
    return ["full_duplex_bench" if is_full_duplex_bench_clip(context.clips[0]) else "turns"]


def read_report(path: Path) -> BenchReport:
    try:
        report = msgspec.json.decode(path.read_bytes(), type=BenchReport)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DuplexError(f"{path} is not a report of the bench: {error}") from error
    if report.format_version != FORMAT_VERSION:
        raise DuplexError(f"{path} has format {report.format_version}; upgrade duplexrt to read it")
    return report
