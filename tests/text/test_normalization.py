import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from duplexrt.text.clause_splitter import ClauseSplitter
from duplexrt.text.normalization import normalize_words
from duplexrt.text.words import split_words

CASES = {
    "$3.50, £1 or 50¢.": "3 dollars 50, 1 pound or 50 cents.",
    "£0.40 40p €1,200.00 $5k": "40 pence 40 pence 1,200 euros 5 thousand dollars",
    "$5-10 or $12/hr": "5 to 10 dollars or 12 dollars per hour",
    "9:00 10:05 10:30 18:00": "9 o'clock 10 oh 5 10 30 18 hundred",
    "9am or 9:00 a.m. or 5 p.m.": "9 A-M or 9 A-M or 5 P-M.",
    "9-5 Mon-Fri, 9am–5:30pm": "9 to 5 Monday to Friday, 9 A-M to 5 30 P-M",
    "9 a.m. - 5 p.m. daily": "9 A-M to 5 P-M daily",
    "in 1905, 2005, 2024 and 1914-1918": "in 19 oh 5, 2005, 20 24 and 19 14 to 19 18",
    "on 2019-03-01": "on March 1st 20 19",
    "555-0147.": "5 5 5, 0 1 4 7.",
    "(555) 010-0199": "(5 5 5) 0 1 0, 0 1 9 9",
    "+44 20 7946 0958": "plus 4 4 2 0 7 9 4 6 0 9 5 8",
    "Call 911 for 500-1000 people": "Call 9 1 1 for 500 to 1000 people",
    "Dr. Lee, e.g. at St. Mary's on Elm St.": "Doctor Lee, for example at Saint Mary's on Elm Street.",
    "J. Smith of the U.S. takes No. 5": "J Smith of the U.S takes number 5",
    "1 km, 5kg, -3°C & 20%": "1 kilometer, 5 kilograms, -3 degrees Celsius and 20 percent",
    "2 * 3, 2*3, 8 / 4, 1/2": "2 times 3, 2 times 3, 8 divided by 4, one half",
    "5 - 2 = 3": "5 minus 2 = 3",
    "https://example.org/map.": "example dot org slash map.",
    "jo_b@example.com,": "jo underscore b at example dot com,",
}


@pytest.mark.parametrize(("clause", "expected"), CASES.items())
def test_normalize_words_expands_numbers_and_abbreviations(clause, expected):
    assert " ".join(normalize_words(clause, "en")) == expected


@pytest.mark.parametrize(
    "clause", ["I am 21st of 1,000, or 3.5.", "No.", "The Sun is well-known.", "Jan sat in 1250 seats", ""]
)
def test_normalize_words_keeps_words_that_espeak_reads_correctly(clause):
    assert normalize_words(clause, "en") == clause.split()


def test_normalize_words_puts_currency_after_magnitude():
    assert normalize_words("$2 million.", "en") == ["2", "million dollars."]


def test_normalize_words_in_other_language_changes_nothing():
    assert normalize_words("Dr. Weber,  9:00", "de") == ["Dr.", "Weber,", "9:00"]


TEXT = st.lists(st.sampled_from(" ".join(CASES).split()) | st.text("0159$£.,:-/*apm( ") | st.text()).map(
    " ".join
)


@seed(1)
@settings(max_examples=400, deadline=None, database=None)
@given(TEXT)
def test_normalize_words_returns_one_entry_per_word_with_punctuation(clause):
    for word, expansion in zip(split_words(clause), normalize_words(clause, "en"), strict=True):
        if word[-1] in ",;:!?":
            assert expansion.endswith(word[-1])


@seed(1)
@settings(deadline=None, database=None)
@given(TEXT, st.integers(1, 9))
def test_normalized_clauses_do_not_depend_on_chunk_size(text, chunk_size):
    def normalize_chunks(chunks):
        splitter = ClauseSplitter()
        clauses = [clause for chunk in chunks for clause in splitter.push(chunk)] + splitter.flush()
        return [normalize_words(clause, "en") for clause in clauses]

    assert normalize_chunks(
        text[start : start + chunk_size] for start in range(0, len(text), chunk_size)
    ) == normalize_chunks([text])
