"""The tools that every run is offered. Their names, signatures and docstrings are sent to the brain."""

from collections.abc import Callable, Iterable

from duplexrt.brain.history import ChatHistory, search_entries
from duplexrt.brain.tools import DeviceTool, TypedTool

MAX_PROGRESS_CHARACTERS = 800


def create_builtin_tools(
    history: ChatHistory,
    get_results: Callable[[], Iterable[tuple[str, str]]],
    on_progress: Callable[[str], None] | None,
) -> dict[str, DeviceTool]:
    """Return the tools by name. The callbacks run on a tool thread. Without `on_progress`, `share` is left out."""

    def context_fetch(query: str = "") -> list[dict[str, str]]:
        """Earlier lines of this conversation: those with the query's words, or else the latest."""
        return search_entries(query, (message._asdict() for message in list(history.messages)))

    def memory_search(query: str) -> list[dict[str, str]]:
        """Earlier requests and their results, by keywords."""
        return search_entries(
            query, ({"request": request, "result": result} for request, result in get_results())
        )

    functions: list[Callable[..., object]] = [context_fetch, memory_search]
    if on_progress:

        def share(text: str) -> str:
            """Tell the user one sentence of news while you go on working. It is not for the final answer."""
            on_progress(text[:MAX_PROGRESS_CHARACTERS])
            return "It will be said at the next pause."

        functions.append(share)
    return {function.__name__: TypedTool(function) for function in functions}
