"""The canned messages about tasks, by language. A language that is not listed uses English."""

from collections.abc import Iterable, Mapping

from duplexrt.brain.tool_calls import ReportLine, ToolCall

MAX_LISTED_CALLS = 3  # in one sentence of a report
MAX_LISTED_CALL_CHARACTERS = 120

StatusMessages = Mapping[str, str]

STATUS_MESSAGES: dict[str, StatusMessages] = {
    "en": {
        "waiting": "One moment.",
        "okay": "Okay.",
        "done": "Done.",
        "no_result": "The server gave no answer, so that may not have been carried out.",
        "calls_succeeded": "This was carried out: {}.",
        "calls_unconfirmed": "This was started, and I don't know how it ended: {}.",
        "calls_interrupted": "This did not finish, and may have partly run: {}.",
        "calls_failed": "This failed: {}.",
        "calls_not_run": "This was not carried out: {}.",
        "retraction": "Please don't rely on what I just said.",
        "more_calls": "and {} more",
        "unnamed_call": "a step",
        "no_side_answer": "I couldn't find that out.",
        "cancelled": "I've stopped that.",
        "denied": "Okay, I won't.",
        "nothing_running": "Nothing is running.",
        "too_many": "I have too much to do already.",
        # The last words must not parse as consent, in case the microphone picks up their echo.
        "permission": "I need your permission for this: {}. Is that what you want?",
        "unclear_answer": "Sorry, I need a clear answer.",
        "too_late": "That has already been started, so I can't change it.",
        "repeat_suffix": " (request {})",
        "session_granted": "Okay, I won't ask about this kind of action again.",
        "unreadable": "I refused a step that I couldn't read out to you.",
        "consent_timeout": "I'll take that as a no.",
        "restarted": "I was restarted, so an earlier request may not have been finished.",
        "connection_lost": "I've lost my connection to the server.",
        "connection_restored": "I'm connected again.",
        "unreachable": "I can't reach the server.",
        "timeout": "The server took too long.",
        "refused": "The server refused my key.",
        "busy": "The server is too busy.",
        "failed": "The server had an error.",
        "garbled": "The server's answer was garbled.",
        "forbidden": "I'm only allowed to look, not to change anything.",
        "declined": "The server declined that request.",
        "filtered": "The server's content filter stopped the answer.",
        "too_long": "The server's answer was too long.",
        "lost": "I lost touch with the server, so that may not have been finished.",
    },
    "zh": {
        "waiting": "请稍等。",
        "okay": "好的。",
        "done": "完成了。",
        "no_result": "服务器没有回答，这件事可能没有完成。",
        "calls_succeeded": "已经执行：{}。",
        "calls_unconfirmed": "已经开始，但我不知道结果：{}。",
        "calls_interrupted": "没有做完，可能执行了一部分：{}。",
        "calls_failed": "执行失败：{}。",
        "calls_not_run": "没有执行：{}。",
        "retraction": "请不要以我刚才说的为准。",
        "more_calls": "还有{}项",
        "unnamed_call": "一个步骤",
        "no_side_answer": "我没有查到。",
        "cancelled": "已经停下了。",
        "denied": "好的，我不做。",
        "nothing_running": "现在没有任务。",
        "too_many": "我手上的事太多了。",
        "permission": "这件事需要您同意：{}。您的意思呢？",
        "unclear_answer": "抱歉，我需要一个明确的答复。",
        "too_late": "这件事已经开始，不能更改了。",
        "repeat_suffix": "（第{}次）",
        "session_granted": "好的，这类操作我不再问了。",
        "unreadable": "有一步我无法念给您听，所以没有同意。",
        "consent_timeout": "那我就不做了。",
        "restarted": "我刚才重启了，之前的请求可能没有完成。",
        "connection_lost": "我和服务器的连接断了。",
        "connection_restored": "连接恢复了。",
        "unreachable": "我连不上服务器。",
        "timeout": "服务器超时了。",
        "refused": "服务器拒绝了我的密钥。",
        "busy": "服务器太忙了。",
        "failed": "服务器出错了。",
        "garbled": "服务器的回答无法读取。",
        "forbidden": "我只能查看，不能更改。",
        "declined": "服务器拒绝了这个请求。",
        "filtered": "服务器的内容过滤中止了回答。",
        "too_long": "服务器的回答太长了。",
        "lost": "我和服务器失去了联系，这件事可能没有完成。",
    },
}


def get_status_messages(language_code: str) -> StatusMessages:
    return STATUS_MESSAGES.get(language_code, STATUS_MESSAGES["en"])


def format_report(report: Iterable[ReportLine], messages: StatusMessages, *, is_spoken: bool) -> str:
    """Return the sentences of `report`, for speech or for display."""

    def describe_call(call: ToolCall) -> str:
        # The arguments of a call that needed no consent were never meant for the user.
        if call.needs_consent and 0 < len(call.text.strip()) <= MAX_LISTED_CALL_CHARACTERS:
            return call.spoken_text if is_spoken else call.text
        return call.tool_name.replace("_", " ") or messages["unnamed_call"]

    sentences = []
    for line in report:
        descriptions = [describe_call(call) for call in line.calls[:MAX_LISTED_CALLS]]
        if len(line.calls) > MAX_LISTED_CALLS:
            descriptions.append(messages["more_calls"].format(len(line.calls) - MAX_LISTED_CALLS))
        sentences.append(messages[line.message_key].format("; ".join(descriptions)))
    return " ".join(sentences)
