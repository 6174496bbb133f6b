"""Inference is written as generators that yield between small steps, so that it can be preempted or cancelled."""

from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Steps = Generator[None, None, Result]


def run_to_completion(steps: Steps[Result]) -> Result:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: Result = stop.value
        return result


def wrap_as_step(function: Callable[[], Result]) -> Steps[Result]:
    yield from ()
    return function()
