"""What the command parser knows about a tool, derived from its JSON schema, and the calls that it produces."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from duplexrt.commands.tokens import find_unit, split_identifier, tokenize_text
from duplexrt.text.lexicons import english_commands as lexicon
from duplexrt.text.lexicons.english_commands import Unit

ParameterType = Literal["choice", "boolean", "integer", "number", "text"]
BOUND_KEYS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    type: ParameterType  # "text" is any type that only a brain can fill
    is_required: bool
    default: Any = None
    choices: tuple[Any, ...] = ()
    is_list: bool = False  # of choices
    bounds: Mapping[str, float] = field(default_factory=dict)  # by BOUND_KEYS
    unit: Unit | None = None
    description: str = ""

    @property
    def is_numeric(self) -> bool:
        return self.type in ("integer", "number")

    @cached_property
    def words(self) -> list[str]:
        return split_identifier(self.name).split()

    @property
    def is_count(self) -> bool:
        return self.type == "integer" and not lexicon.COUNT_NAMES.isdisjoint(self.words)

    @property
    def minimum(self) -> float:
        return self.bounds.get("minimum", self.bounds.get("exclusiveMinimum", -math.inf))

    @property
    def maximum(self) -> float:
        return self.bounds.get("maximum", self.bounds.get("exclusiveMaximum", math.inf))

    def accepts_number(self, value: float) -> bool:
        step = self.bounds.get("multipleOf", 1 if self.type == "integer" else 0)
        return (
            math.isfinite(value)
            and self.minimum <= value <= self.maximum
            and value not in (self.bounds.get("exclusiveMinimum"), self.bounds.get("exclusiveMaximum"))
            and (not step or abs(math.remainder(value, step)) < 1e-6)
        )


@dataclass(frozen=True, eq=False)
class ToolSpec:
    name: str
    description: str
    parameters: tuple[Parameter, ...]
    examples: tuple[str, ...] = ()
    confirmation_template: str = ""
    is_safe: bool = False
    returns_text: bool = True  # its result can be spoken as it is

    @cached_property
    def words(self) -> list[str]:
        return split_identifier(self.name).split() or [self.name]

    @cached_property
    def name_stems(self) -> set[str]:
        return {token.stem for token in tokenize_text(" ".join(self.words))}

    @cached_property
    def vocabulary_stems(self) -> set[str]:
        """The stems of the content words in the name, the docstring, the parameter names and the examples."""
        names = (word for parameter in self.parameters for word in parameter.words)
        text = " , ".join([*self.words, self.description, *names, *self.examples])
        return {token.stem for token in tokenize_text(text) if token.is_content and token.number is None}

    @property
    def text_parameter_names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.type == "text"]

    @property
    def is_query(self) -> bool:
        """Whether a question may call it."""
        return self.is_safe and self.words[0] in lexicon.QUERY_VERBS

    @property
    def speech_acts(self) -> set[str]:
        """The kinds of turn that may call it."""
        speech_acts = {"request"}
        if self.is_query:
            speech_acts.add("question")
        if self.words[0] in lexicon.CANCEL_VERBS:
            speech_acts.add("cancellation")
        return speech_acts

    @property
    def is_setter(self) -> bool:
        """Whether a second call replaces the effect of the first."""
        return self.words[0] == lexicon.SETTER_VERB

    @property
    def value_phrases(self) -> list[str]:
        return [format_choice(value) for parameter in self.parameters for value in parameter.choices]


@dataclass(frozen=True)
class Command:
    """A call that may still lack arguments."""

    tool: ToolSpec
    arguments: Mapping[str, Any] = field(default_factory=dict)  # JSON values
    doubtful_names: frozenset[str] = frozenset()  # parameters that the turn mentions without a usable value
    rejected_names: frozenset[str] = frozenset()  # parameters whose spoken value is out of bounds

    @property
    def open_parameter(self) -> Parameter | None:
        """The parameter to ask for, or None if the call is complete."""
        unresolved = [
            parameter
            for parameter in self.tool.parameters
            if parameter.name not in self.arguments
            and (parameter.is_required or parameter.name in self.doubtful_names | self.rejected_names)
        ]
        return min(unresolved, key=lambda parameter: parameter.name not in self.rejected_names, default=None)

    def apply_update(self, update: "Command") -> "Command":
        """Return this call with every parameter that `update` mentions replaced."""
        unresolved_names = update.doubtful_names | update.rejected_names
        kept = {name: value for name, value in self.arguments.items() if name not in unresolved_names}
        return Command(
            self.tool,
            {**kept, **update.arguments},
            self.doubtful_names.difference(update.arguments) | update.doubtful_names,
            self.rejected_names.difference(update.arguments) | update.rejected_names,
        )


@dataclass(frozen=True)
class CommandContext:
    """The state of a conversation that a turn is interpreted in."""

    tools: tuple[ToolSpec, ...]
    has_brain: bool = False
    previous_commands: tuple[Command, ...] = ()  # that the turn may complete or correct
    has_previous_started: bool = False  # one of them has been executed
    can_repeat_question: bool = False  # for their open parameter, after an answer that is not understood


@dataclass(frozen=True)
class ParsedTurn:
    commands: tuple[Command, ...]
    is_confident: bool = True  # if not, even a safe tool needs confirmation
    is_revision: bool = False  # `commands` replaces the context's `previous_commands`
    has_unknown_words: bool = False  # they may qualify the request, which a brain could take into account

    @property
    def open_command(self) -> Command | None:
        return next((command for command in self.commands if command.open_parameter), None)


def format_choice(value: Any) -> str:
    return split_identifier(value) if isinstance(value, str) else str(value)


def parse_parameters(schema: Mapping[str, Any], tool_description: str) -> tuple[Parameter, ...]:
    def resolve_schema(node: Mapping[str, Any]) -> dict[str, Any]:
        """Inline a reference, and unwrap an optional type."""
        variants = [variant for variant in node.get("anyOf", ()) if variant.get("type") != "null"]
        if len(variants) == 1:
            return resolve_schema(variants[0]) | dict(node)
        if "$ref" in node:
            return {**schema["$defs"][node["$ref"].rpartition("/")[2]], **node}
        return dict(node)

    parameters = []
    for name, node in schema.get("properties", {}).items():
        node = resolve_schema(node)
        is_list = node.get("type") == "array" and isinstance(node.get("items"), dict)
        values = (resolve_schema(node["items"]) if is_list else node).get("enum", ())
        choices = tuple(value for value in values if value is not None)
        scalar_type = node.get("type") if node.get("type") in ("boolean", "integer", "number") else "text"
        parameters.append(
            Parameter(
                name,
                "choice" if choices else scalar_type,  # type: ignore[arg-type]
                name in schema.get("required", ()),
                node.get("default"),
                choices,
                is_list,
                {key: node[key] for key in BOUND_KEYS if key in node},
                None if choices else _infer_unit(name, node.get("description", ""), tool_description),
                node.get("description", ""),
            )
        )
    return tuple(parameters)


def _infer_unit(name: str, description: str, tool_description: str) -> Unit | None:
    """Return the unit in the parameter's name, in its description, or after its name in the docstring."""
    words = split_identifier(name).split()
    if "per" in words:
        return None
    clause = re.search(rf"\b{re.escape(name)}\b[^.;,\n]*", tool_description, re.IGNORECASE)
    described = re.findall(
        r"\bin (?:degrees (?=[CcFf]))?(\w\w+)", f"{description} {clause[0] if clause else ''}"
    )
    candidates: Sequence[str] = [*reversed(words), *(word.lower() for word in described)]
    return next((unit for word in candidates if (unit := find_unit(word)) and unit.scale != 360), None)
