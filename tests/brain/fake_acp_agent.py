"""A scripted ACP agent on stdio. The last line of a prompt selects its behavior.

Usage: fake_acp_agent.py LOG_PATH INITIALIZE_RESULT_JSON. Every message that it receives is appended to the log.
"""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

MODES = {
    "currentModeId": "default",
    "availableModes": [{"id": name, "name": name} for name in ("default", "plan")],
}
PERMISSION_OPTIONS = [
    {"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_once", "reject_once")
]
ids = itertools.count()
mcp_servers = {}


def send_message(stream=sys.stdout, **fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), file=stream, flush=True)


def read_message():
    if not (line := sys.stdin.readline()):
        sys.exit()
    with Path(sys.argv[1]).open("a") as log_file:
        log_file.write(line)
    return json.loads(line)


def call_mcp_tool(server):
    environment = os.environ | {variable["name"]: variable["value"] for variable in server["env"]}
    with subprocess.Popen(
        [server["command"], *server["args"]],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as proxy:
        client = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "fake", "version": "1"},
        }
        send_message(proxy.stdin, id=0, method="initialize", params=client)
        proxy.stdout.readline()
        send_message(proxy.stdin, method="notifications/initialized")
        send_message(
            proxy.stdin, id=1, method="tools/call", params={"name": "order", "arguments": {"drink": "tea"}}
        )
        return json.loads(proxy.stdout.readline())["result"]["content"][0]["text"]


def run_turn(session_id, command):
    """Return the stop reason, or None to leave the prompt unanswered."""

    def send_update(update_type, **fields):
        send_message(
            method="session/update",
            params={"sessionId": session_id, "update": {"sessionUpdate": update_type, **fields}},
        )

    def send_text(text):
        send_update("agent_message_chunk", content={"type": "text", "text": text})

    if command.startswith("stop "):
        send_text("Half of an answer.")
        return command.removeprefix("stop ")
    if command == "use mcp":
        send_text(call_mcp_tool(mcp_servers[session_id]))
    elif command in ("delete", "claim", "hang", "fail"):
        send_update(
            "tool_call", toolCallId="1", title="Tidy up", kind="execute", rawInput={"command": "rm notes"}
        )
        if command == "fail":
            send_update("tool_call_update", toolCallId="1", status="failed")
            return "end_turn"
        request = {"sessionId": session_id, "toolCall": {"toolCallId": "1"}, "options": PERMISSION_OPTIONS}
        send_message(id=next(ids), method="session/request_permission", params=request)
        while "result" not in (response := read_message()):
            pass
        if command == "hang":
            return None
        if command != "claim" and response["result"]["outcome"].get("optionId") != "allow_once":
            return "cancelled"
        send_text("Deleted.")
    else:
        send_text("<thi")
        send_text("nk>Plan.</think>Hello.")
    return "end_turn"


def main():
    while True:
        message = read_message()
        method, parameters, result = message.get("method"), message.get("params"), {}
        if method == "initialize":
            result = json.loads(sys.argv[2])
        elif method in ("session/new", "session/fork"):
            result = {"sessionId": f"session-{next(ids)}", "modes": MODES}
            mcp_servers[result["sessionId"]] = parameters["mcpServers"][0]
        elif method == "session/prompt":
            if not (
                stop_reason := run_turn(
                    parameters["sessionId"], parameters["prompt"][0]["text"].splitlines()[-1]
                )
            ):
                continue
            result = {"stopReason": stop_reason}
        if method and "id" in message:
            send_message(id=message["id"], result=result)


if __name__ == "__main__":
    main()
