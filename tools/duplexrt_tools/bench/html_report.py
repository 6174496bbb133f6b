"""Renders one report, or a comparison of two, as a self-contained HTML page."""

import base64
import io
from collections.abc import Iterator
from importlib.resources import files

import numpy as np
from jinja2 import Environment
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from duplexrt_tools.bench.metrics import (
    LATENCY_TITLE,
    ORIGIN_TITLES,
    POOLED_NOTE,
    BenchReport,
    Metric,
    compute_latency,
    format_difference,
    format_interval,
)
from duplexrt_tools.bench.scenarios.turn_taking import CUT_IN_TITLE, STAGE_TITLES

STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "text.parse_math": False,
}


def render_html(reports: list[BenchReport]) -> str:
    template = Environment(autoescape=True).from_string(
        files(__package__).joinpath("page.html").read_text("utf-8")
    )
    with rc_context(STYLE):  # type: ignore[arg-type]
        return template.render(
            pooled_note=POOLED_NOTE,
            reports=reports,
            rows=build_table(reports),
            charts=list(_generate_charts(reports)),
        )


def build_table(reports: list[BenchReport]) -> list[list[str]]:
    """Return a header row and a row for each metric. With two reports, the last column is the paired difference."""
    rows = [
        [
            "scenario",
            "metric",
            *(report.name for report in reports),
            "95% interval" if len(reports) == 1 else "difference (95%)",
        ]
    ]
    for scenario, name in _list_metric_keys(reports):
        metrics = [report.get_metric(scenario, name) for report in reports]
        present = [metric for metric in metrics if metric]
        if len(present) < len(reports):
            summary = ""
        elif len(reports) == 1:
            summary = format_interval(present[0])
        else:
            summary = format_difference(*present)
        rows.append([scenario, name, *(metric.text if metric else "" for metric in metrics), summary])
    return rows


def _list_metric_keys(reports: list[BenchReport]) -> list[tuple[str, str]]:
    keys = (
        (scenario, metric.name)
        for report in reports
        for scenario, metrics in report.scenarios.items()
        for metric in metrics
    )
    return list(dict.fromkeys(keys))


def _generate_charts(reports: list[BenchReport]) -> Iterator[tuple[str, str]]:
    if any(report.get_metric("turns", LATENCY_TITLE) or "curve" in report.scenarios for report in reports):
        yield "Response latency against cut-ins", _encode_svg(_plot_trade_off(reports))
    for report in reports:
        for label, latency in _group_by_origin(report).items():
            if stages := _select_stages(report, latency):
                yield f"The stages of a turn: {label}", _encode_svg(_plot_waterfall(stages))
    for scenario, name in _list_metric_keys(reports):
        metrics = {
            index: metric
            for index, report in enumerate(reports)
            if (metric := report.get_metric(scenario, name)) and metric.unit == "ms"
        }
        if metrics and scenario != "curve" and not name.startswith(tuple(STAGE_TITLES.values())):
            yield f"{scenario}: {name}", _encode_svg(_plot_distribution(reports, metrics))


def _group_by_origin(report: BenchReport) -> dict[str, Metric]:
    """Return each origin's response latency by chart label, or the pooled latency if origins are unknown."""
    for suffixes in [f", {title}" for title in ORIGIN_TITLES.values()], [""]:
        latencies = {
            f"{report.name}{suffix}": latency
            for suffix in suffixes
            if (latency := report.get_metric("turns", f"{LATENCY_TITLE}{suffix}"))
        }
        if latencies:
            break
    return latencies


def _select_stages(report: BenchReport, latency: Metric) -> list[Metric]:
    """Return the report's stage metrics, over only the clips of `latency`."""
    stages = []
    for title in STAGE_TITLES.values():
        stage = report.get_metric("turns", title)
        if stage and (
            times_s := {clip: stage.clips[clip] / 1000 for clip in latency.clips if clip in stage.clips}
        ):
            stages.append(compute_latency(title, times_s))
    return stages


def _create_axes(x_label: str, y_label: str = "") -> Axes:
    axes = Figure((6, 3.6), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    return axes


def _encode_svg(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file := io.BytesIO(), format="svg", metadata={"Creator": None, "Type": None})
    return base64.b64encode(file.getvalue()).decode()


def _plot_trade_off(reports: list[BenchReport]) -> Axes:
    axes = _create_axes("clips cut in on, %", "response latency p50, ms")
    for index, report in enumerate(reports):
        if curve := report.scenarios.get("curve"):
            cut_in_rates, times_ms = (
                np.array([metric.value for metric in curve[start::2]], float) for start in (1, 0)
            )
            axes.plot(
                100 * cut_in_rates,
                times_ms,
                ".:",
                color=f"C{index}",
                label=f"{report.name}, by patience, if compute took no time",
            )
        if cut_ins := report.get_metric("turns", CUT_IN_TITLE):
            x, x_error = _get_value_and_errors(cut_ins, 100)
            for marker, (label, latency) in zip("os", _group_by_origin(report).items(), strict=False):
                y, y_error = _get_value_and_errors(latency)
                axes.errorbar(x, y, y_error, x_error, marker, color=f"C{index}", capsize=3, label=label)
    axes.update_datalim([(0, 0)])  # so that the margins scale with the whole axis
    axes.autoscale()
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()
    return axes


def _get_value_and_errors(metric: Metric, scale: float = 1) -> tuple[float, list[list[float]]]:
    value = metric.value or 0
    return scale * value, [[scale * abs(bound - value)] for bound in metric.interval or (value, value)]


def _plot_waterfall(stages: list[Metric]) -> Axes:
    axes, start_ms = _create_axes("median ms from the end of speech"), 0.0
    for stage in stages:
        end_ms, errors = _get_value_and_errors(stage)
        bar = axes.barh(stage.name, end_ms - start_ms, left=start_ms, xerr=errors, capsize=3, color="C0")
        axes.bar_label(bar, [f"{end_ms:.0f}"], padding=4)
        start_ms = end_ms
    axes.invert_yaxis()
    axes.margins(x=0.12)
    return axes


def _plot_distribution(reports: list[BenchReport], metrics: dict[int, Metric]) -> Axes:
    axes = _create_axes("ms; the band is the median's 95% interval", "fraction of clips at or below")
    for index, metric in metrics.items():
        axes.ecdf(list(metric.clips.values()), color=f"C{index}", label=reports[index].name)
        axes.axvspan(*metric.interval or (0, 0), color=f"C{index}", alpha=0.15, linewidth=0)
    axes.legend(loc="lower right")
    return axes
