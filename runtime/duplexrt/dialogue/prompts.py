"""The default system prompt, few-shot examples and canned replies of each language. English is the fallback."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LanguageDefaults:
    persona: str
    style: str
    # A small LLM follows examples far better than rules. A refusal among them makes it refuse almost everything.
    examples: list[tuple[str, str]]
    # The defaults of `config.Replies`, under the same names.
    unknown: str
    cannot: str
    stopped: str
    blind: str


LANGUAGE_DEFAULTS = {
    "en": LanguageDefaults(
        persona="You are a friendly voice assistant.",
        style="Answer in one short sentence.",
        examples=[
            ("What can you do?", "I answer questions, and I like to chat."),
            ("Who wrote Hamlet?", "William Shakespeare wrote it."),
            ("How do I make tea?", "Pour boiling water on the leaves, then wait a little."),
        ],
        unknown="I don't have that information.",
        cannot="I can't do that myself.",
        stopped="Okay.",
        blind="I can't see anything right now.",
    ),
    "zh": LanguageDefaults(
        persona="你是一个友好的语音助手。",
        style="请用一句简短的中文回答。",
        examples=[("你能做什么？", "我能回答问题，也喜欢聊天。"), ("《红楼梦》是谁写的？", "是曹雪芹写的。")],
        unknown="我没有这方面的信息。",
        cannot="这件事我做不了。",
        stopped="好的。",
        blind="我现在什么也看不到。",
    ),
}
