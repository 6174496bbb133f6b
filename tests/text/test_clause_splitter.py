import time

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from duplexrt.text.clause_splitter import MAX_CLAUSE_CHARACTERS, MAX_CLAUSE_WORDS, ClauseSplitter

# Each `|` marks an expected clause boundary.
BOUNDARY_CASES = [
    "Hello there.|How are you?|Fine!",
    "One thing:|it rains;|we stay.",
    "Yes, we do,|every day.",
    "Ask Dr. Lee at 9 a.m. about the $3.50 fee.",
    "About 1,000 come at 10:30,|e.g. J. R. Smith.",
    "We open at 9 a.m.|We close at 5 p.m. Monday to Friday.",
    "Use gate B.|It is near St. Mary's.",
    "No.|Take bus No. 5 on the 3rd.|Thanks.",
    "See https://example.org/a_b?x=1,2.|Then call.",
    'She said "Go."|We went.',
    "12.|That is a dozen.",
    "2 * 3 is 6,|as is 2*3.",
    "You can leave your coat at the desk by the door|and collect it later.",
    "You can leave your coat at the desk between 9 and 5.",
    "Tea and cake.",
]
MARKUP_CASES = [
    ("**Hello.** It is *very* `good`.", ["Hello.", "It is very good."]),
    ("## Menu\n- Tea\n* __Cake__\n1. Soup\n2) Bread\n---\n", ["Menu", "Tea", "Cake", "Soup", "Bread"]),
    ("See [our map](https://example.org/a_(b)). Bye", ["See our map.", "Bye"]),
    ("[map](broken and more", ["map and more"]),
    ("Great 😊! See   you 👩‍🚀 soon ❤️", ["Great!", "See you soon"]),
    ("```python\nx_y\n```", ["x_y"]),
    ("你好。今天九点关门！", ["你好。", "今天九点关门！"]),
    ("... ** 😊\n- \n!", []),
]


def split_chunks(*chunks):
    splitter = ClauseSplitter()
    return [clause for chunk in chunks for clause in splitter.push(chunk)] + splitter.flush()


@pytest.mark.parametrize("marked_text", BOUNDARY_CASES)
def test_splitter_splits_at_expected_boundaries(marked_text):
    assert split_chunks(marked_text.replace("|", " ")) == marked_text.split("|")


@pytest.mark.parametrize(("text", "clauses"), MARKUP_CASES)
def test_splitter_removes_markup(text, clauses):
    assert split_chunks(text) == split_chunks(*text) == clauses


@pytest.mark.parametrize("text", ["Hello. ", "Here it is, ", "Note: ", "Title\n", "At 9 a.m. B", "No. W"])
def test_push_returns_clause_at_first_unambiguous_character(text):
    splitter = ClauseSplitter()
    assert splitter.push(text[:-1]) == []
    assert len(splitter.push(text[-1])) == 1


@pytest.mark.parametrize("phrase", ["Dr. Lee", "9 a.m."])
@pytest.mark.parametrize("count", range(MAX_CLAUSE_WORDS - 3, MAX_CLAUSE_WORDS + 1))
def test_splitter_at_word_limit_keeps_phrase_together(phrase, count):
    assert any(phrase in clause for clause in split_chunks("la " * count + phrase + " today"))


def test_flush_resets_splitter_state():
    splitter = ClauseSplitter()
    splitter.push("Ask Dr. [a](b")
    splitter.flush()
    assert splitter.push("7. Yes. ") == ["7.", "Yes."]


FRAGMENTS = [
    *" ".join(BOUNDARY_CASES + [text for text, _ in MARKUP_CASES]).split(" "),
    *"  \n*[](.",
    "x" * 170,
    "la " * 28,
]


@seed(1)
@settings(max_examples=400, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([*FRAGMENTS, *(fragment + " " for fragment in FRAGMENTS)]) | st.text(max_size=3)
    ),
    st.data(),
)
def test_splitter_with_any_chunking_returns_same_bounded_clauses(fragments, data):
    text = "".join(fragments)
    offsets = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    clauses = split_chunks(text)
    assert (
        split_chunks(
            *(text[start:end] for start, end in zip([0, *offsets], [*offsets, len(text)], strict=True))
        )
        == clauses
    )
    assert split_chunks(*text) == clauses
    for clause in clauses:
        assert clause == " ".join(clause.split())
        assert any(character.isalnum() for character in clause)
        assert len(clause) <= MAX_CLAUSE_CHARACTERS and len(clause.split()) <= MAX_CLAUSE_WORDS


@pytest.mark.parametrize("fragment", ["x", "*", "_", "1 ", "Dr. ", "[a](", ")", ". "])
def test_splitter_with_degenerate_text_runs_in_linear_time(fragment):
    def measure_cpu_time_s(count):
        start = time.process_time()
        split_chunks(fragment * count)
        return time.process_time() - start

    assert measure_cpu_time_s(20_000) < 30 * measure_cpu_time_s(2_000) + 0.05
