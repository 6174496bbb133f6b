"""The records that a TaskManager works on."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from duplexrt.brain.announcements import Announcement
from duplexrt.brain.command_run import CommandPlan
from duplexrt.brain.ledger import generate_id
from duplexrt.brain.service import BrainService
from duplexrt.brain.task_run import DeviceRun
from duplexrt.brain.task_state import TaskState
from duplexrt.brain.tools import DeviceTool
from duplexrt.commands.schema import Command
from duplexrt.config import Config
from duplexrt.duplex.protocols import ConversationContext


@dataclass
class TaskDependencies:
    service: BrainService
    config: Config
    context: ConversationContext
    tools: dict[str, DeviceTool]  # of this conversation only

    @property
    def device_tools(self) -> dict[str, DeviceTool]:
        return self.service.device_tools | self.tools


@dataclass(eq=False)
class RunHandle:
    id: str
    run: DeviceRun
    future: Future[None]
    answer: Announcement | None = None


@dataclass(eq=False)
class Task:
    text: str
    thread_id: str
    id: str = field(default_factory=generate_id)
    state: TaskState = field(default_factory=TaskState)
    main_run: RunHandle = field(init=False)
    side_run: RunHandle | None = None  # of the side question that is being answered
    spoken_report: str = ""  # what its tools did, if the brain's answer did not settle that
    plan: CommandPlan | None = None  # set if the device chose the calls
    is_plan_stopped: bool = False  # a stop command was detected, so no further call of `plan` may start
    answers: list[Announcement] = field(default_factory=list)  # including those that were dropped

    @property
    def started_commands(self) -> tuple[Command, ...]:
        return self.plan.commands[: sum(call.has_started for call in self.state.calls)] if self.plan else ()
