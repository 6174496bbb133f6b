import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from duplexrt.text.tag_filter import TagFilter, remove_tagged_blocks

CASES = {
    "<think>Plan.</think>Hello.": "Hello.",
    "A <THINK>x</Think>B <thought>y</thought>C": "A B C",
    'Sure. <tool_call>{"name": "f"}</tool_call>Done.': "Sure. Done.",
    "<think>Call <tool_call>f</tool_call> later.</think>Hello.": "Hello.",
    "Hello.<think>Never closed": "Hello.",
    "Hello.</tool_call>": "Hello.",
    "1 < 2, <b>, <thin ice and <<think>x</think> <": "1 < 2, <b>, <thin ice and < <",
}


def filter_chunks(chunks, may_start_in_reasoning=False):
    tag_filter = TagFilter(may_start_in_reasoning)
    return "".join(map(tag_filter.push, chunks)) + tag_filter.flush(), tag_filter.tool_call_texts


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_filter_removes_blocks_at_every_split_position(text, expected):
    assert filter_chunks(text)[0] == expected
    for index in range(len(text) + 1):
        assert filter_chunks([text[:index], text[index:]])[0] == expected


def test_filter_returns_text_before_message_ends():
    tag_filter = TagFilter()
    assert [tag_filter.push(text) for text in ("Hi <", "b> <thi", "nk>x</think>you")] == [
        "Hi ",
        "<b> ",
        "you",
    ]


def test_filter_collects_tool_calls_outside_reasoning_only():
    text = "<think><tool_call>draft</tool_call></think><tool_call>a <b></tool_call><tool_call>c"
    assert filter_chunks(text) == ("", ["a <b>", "c"])


def test_filter_with_implicit_reasoning_removes_text_before_closing_tag():
    assert filter_chunks("Plan. <tool_call>draft</tool_call></think>Hello.", True) == ("Hello.", [])
    assert filter_chunks("Hello.", True) == ("Hello.", [])
    assert remove_tagged_blocks("Plan.</think>Hello.") == "Hello."


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", "<", "</t", "hink>", "a"])
    )
)
def test_filter_result_does_not_depend_on_chunking(chunks):
    text = "".join(chunks)
    tag_filter = TagFilter()
    tag_filter.push(text)
    assume(not tag_filter.has_implicit_reasoning)
    assert filter_chunks(text) == filter_chunks(chunks) == filter_chunks([text])
