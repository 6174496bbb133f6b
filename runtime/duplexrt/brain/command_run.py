"""Executes the calls that the device chose, in place of a brain."""

import itertools
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

import msgspec

from duplexrt.brain.task_run import DeviceRun
from duplexrt.brain.tool_calls import CallState, GrantScope
from duplexrt.brain.tools import EMPTY_RESULT
from duplexrt.commands.phrasing import describe_commands, format_confirmation, format_read_back
from duplexrt.commands.schema import Command


@dataclass(frozen=True)
class CommandPlan:
    """Complete calls that run in order. Consecutive calls of one tool share one confirmation."""

    commands: tuple[Command, ...]
    is_confirmation_forced: bool = False  # for safe tools too, and despite a "don't ask again"

    @property
    def groups(self) -> list[list[Command]]:
        return [list(group) for _, group in itertools.groupby(self.commands, lambda command: command.tool)]

    def needs_consent(self, command: Command) -> bool:
        return self.is_confirmation_forced or not command.tool.is_safe

    def format_opening(self, session_grants: Set[GrantScope]) -> tuple[str, bool]:
        """Return what is said before any call runs, and whether it is the first call's confirmation."""

        def is_prompted(command: Command) -> bool:
            is_granted = (False, command.tool.name, "") in session_grants and not self.is_confirmation_forced
            return self.needs_consent(command) and not is_granted

        if is_prompted(self.commands[0]):
            return format_confirmation(self.groups[0]), True
        unprompted = list(itertools.takewhile(lambda command: not is_prompted(command), self.commands))
        return format_read_back(unprompted), False

    async def execute(self, run: DeviceRun) -> None:
        """Run the calls until one does not succeed, and record the rest as skipped."""
        results: list[str] = []
        has_failed = False
        for group in self.groups:
            prepared = [
                run.prepare_call(command.tool.name, msgspec.json.encode(command.arguments).decode())
                for command in group
            ]
            for index, (command, (call, execute)) in enumerate(zip(group, prepared, strict=True)):
                call = replace(call, spoken_text=describe_commands([command]), needs_consent=False)
                if has_failed:
                    run.record_call(replace(call, state=CallState.SKIPPED))
                    continue
                if index == 0 and self.needs_consent(command):
                    call = replace(
                        call,
                        needs_consent=True,
                        consent_text="; ".join(other.text for other, _ in prepared),
                        prompt=format_confirmation(group),
                        is_grant_ignored=self.is_confirmation_forced,
                    )
                result = await run.request_call(call, execute)
                has_failed = result.state is not CallState.SUCCEEDED
                results.append(result.text if command.tool.returns_text else _remove_json_syntax(result.text))
        if not has_failed:
            run.emit_text(_join_results(results))


def _remove_json_syntax(text: str) -> str:
    return " ".join(re.sub(r'[{}\[\]"_]', " ", text.replace('":', " ").replace(',"', ", ")).split())


def _join_results(results: Sequence[str]) -> str:
    return " ".join(result for result in results if result != EMPTY_RESULT) or EMPTY_RESULT
