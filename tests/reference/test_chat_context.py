"""After any sequence of operations, a ChatContext must reply like a new one with the same history."""

import pytest
from helpers.tiny_models import export_test_bundle, write_chat_model
from hypothesis import given, settings
from hypothesis import strategies as st

from duplexrt.models.chat_context import ChatContext, PromptPrefix
from duplexrt.models.llm import LanguageModel

TEXTS = st.text("ab é", max_size=24)


@pytest.fixture(scope="module")
def prefix(engine, tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat")
    # With one layer, a key depends only on its own token, so eviction can be checked exactly.
    write_chat_model(directory / "model", layers=1)
    bundle = export_test_bundle(
        {"language_model": directory / "model"}, directory / "bundle", precision="float"
    )
    return PromptPrefix(
        LanguageModel(engine, bundle.get_model_directory("language_model")), "Be brief.", [("Hi.", "Hello.")]
    )


def generate_text(prefix, history, turn, context=None):
    context = context or ChatContext(prefix)
    for exchange in history:
        context.append_exchange(*exchange)
        list(context.prefill(""))
    return "".join(context.generate_reply(turn, {256: 99, 257: 99}, 12))


@settings(max_examples=100)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["prefill", "draft", "append", "truncate", "set_system_prompt", "clear"]),
            TEXTS,
            st.integers(0, 9),
        ),
        max_size=8,
    ),
    TEXTS,
)
def test_chat_context_reply_is_unaffected_by_abandoned_steps(prefix, operations, turn):
    context, history, expected_prefix = ChatContext(prefix), [], prefix
    for operation, text, step_count in operations:
        if operation == "append":
            history.append((text, "ba"))
            context.append_exchange(*history[-1])
        elif operation == "truncate":
            history[-1:] = [(user, text) for user, _ in history[-1:]]
            context.truncate_last_reply(text)
        elif operation == "set_system_prompt":
            expected_prefix = PromptPrefix(prefix.model, text, [("Hi.", "Hello.")])
            context.set_system_prompt(text)
        elif operation == "clear":
            history = []
            context.clear()
        else:
            steps = context.prefill(text) if operation == "prefill" else context.generate_reply(text, {}, 9)
            list(zip(range(step_count), steps, strict=False))
    assert generate_text(prefix, [], turn, context) == generate_text(expected_prefix, history, turn)


def test_chat_context_reply_depends_only_on_latest_exchanges(prefix):
    history = [(f"{index} " * 30, f"{index * 7}" * 20) for index in range(10, 60)]
    assert (
        generate_text(prefix, history, "a")
        == generate_text(prefix, history[-3:], "a")
        != generate_text(prefix, history[:3], "a")
    )
