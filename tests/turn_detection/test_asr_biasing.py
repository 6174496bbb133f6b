"""Contextual biasing: phrases are recognized where they were spoken, and nowhere else."""

import numpy as np
import pytest
from helpers.harness import open_harness

from duplexrt import Config
from duplexrt.events import UserTurn
from duplexrt.models import whisper_biasing
from duplexrt.models.asr import AsrHints, AsrHintSource
from duplexrt.models.phrase_index import MAX_CONTEXT_TOKENS, PhraseIndex
from duplexrt.models.rank_bpe import encode_text
from duplexrt.models.whisper import Whisper
from duplexrt.models.whisper_biasing import BiasedWhisperStream
from duplexrt.utils.steps import run_to_completion

PHRASES = "hey Reachy", "halt the arm", "latte", "iced mocha", "cappuccino", "milk", "skim milk", "sweetener"


@pytest.fixture(scope="module")
def whisper(bundle, engine):
    return Whisper(engine, bundle.get_model_directory("recogniser"))


@pytest.fixture(scope="module")
def transcribe(whisper):
    stream = BiasedWhisperStream(whisper, "en")

    def transcribe_samples(samples, **hints):
        if not hints:
            return stream.transcribe(samples)
        return run_to_completion(stream.transcribe_with_hints(samples, (), AsrHints(**hints)))

    return transcribe_samples


def test_encoding_without_merges_equals_the_decoder_tokens(whisper, transcribe, synthesize_user):
    result = transcribe(synthesize_user("I'd like a cappuccino, with sweetener."))
    assert encode_text(whisper.tokenizer, f" {result.text}") == list(result.tokens)
    assert whisper.tokenizer.decode(encode_text(whisper.tokenizer, " Café 拿铁")) == " Café 拿铁"


def test_hint_source_merges_phrases_and_drops_blank_ones():
    assert not AsrHintSource(("", " ")).get_hints()
    source = AsrHintSource(("hey  robot", "tea"), lambda: AsrHints(("tea", "latte"), is_number_expected=True))
    assert source.get_hints() == AsrHints(("hey robot", "tea", "latte"), is_number_expected=True)


def test_context_is_bounded(whisper):
    index = PhraseIndex(whisper.tokenizer, ["x" * 5000, "?!", *(f"item{number}" for number in range(500))])
    assert MAX_CONTEXT_TOKENS - 10 < len(index.context_tokens) <= MAX_CONTEXT_TOKENS


@pytest.mark.parametrize(
    ("text", "expected"),
    [("With skin milk.", ("skin milk", "skim milk")), ("An ice mocker.", ("ice mocker", "iced mocha"))],
)
def test_misspelled_phrase_is_the_best_candidate(whisper, text, expected):
    best = next(
        span for span in PhraseIndex(whisper.tokenizer, PHRASES).find_spans(text) if span.similarity < 1
    )
    assert (text[best.start : best.end], best.phrase) == expected


def test_correct_transcript_has_no_candidate(whisper):
    index = PhraseIndex(whisper.tokenizer, PHRASES)
    assert [span.phrase for span in index.find_spans("Get me a latte.")] == ["latte"]
    assert not index.is_context_copy("A cappuccino, an iced mocha and a latte.")
    assert index.is_context_copy("A latte, iced mocha, cappuccino.")


async def test_vocabulary_changes_a_conversation_transcript(assistant, synthesize_user):
    transcripts = []
    for config in (Config(), Config(vocabulary=("Kwillo",))):
        async with open_harness(assistant, config=config) as harness:
            await harness.push_audio(synthesize_user("I have a meeting with Kwillo today."))
            await harness.wait_for_event(UserTurn)
        transcripts += harness.get_texts(UserTurn)
    assert ["Kwillo" in text for text in transcripts] == [False, True], transcripts


def test_phrase_outside_the_context_is_scored_against_the_audio(transcribe, synthesize_user):
    # "skim milk" only recombines earlier words, so it is a candidate but is not in the context.
    phrases = "skim", "milk", "skim milk", "hey robot"
    assert "skim milk" in transcribe(synthesize_user("Tea with skin milk."), phrases=phrases).text
    question = transcribe(synthesize_user("Are they robots or people?"), phrases=phrases).text
    assert "robots" in question and "hey" not in question.lower().split()


def test_phrase_that_the_unbiased_decoder_rejects_is_dropped(transcribe, synthesize_user, monkeypatch):
    monkeypatch.setattr(whisper_biasing, "CANDIDATE_MARGIN_NATS", np.inf)  # Accepts every candidate.
    speech = synthesize_user("I wrote a letter to my mother.")
    assert transcribe(speech, phrases=("lettuce leaf", "a lettuce")).text == transcribe(speech).text


def test_phrases_are_not_heard_in_noise_or_other_speech(whisper, transcribe, load_recordings, full_length):
    index = PhraseIndex(whisper.tokenizer, PHRASES)
    noises = [samples[:48_000] for samples, _ in load_recordings("noise")[:: 1 if full_length else 3]]
    sentences = [samples for samples, _ in load_recordings("asr_en")[:: 1 if full_length else 12]]
    for samples in noises + sentences:
        text = transcribe(samples, phrases=PHRASES).text
        assert all(span.similarity < 1 for span in index.find_spans(text)), text


def test_expected_number_replaces_a_homophone_but_not_another_answer(
    transcribe, synthesize_user, load_recordings
):
    speech = np.pad(synthesize_user("Hive."), 4000)
    assert transcribe(speech).text not in ("Five.", "5.", "5")
    assert transcribe(speech, is_number_expected=True).text == "Five."
    assert "you" in transcribe(synthesize_user("Thank you."), is_number_expected=True).text
    for samples, entry in load_recordings("short")[::3]:
        if entry["text"].lower().strip(".") in ("no", "stop"):
            assert transcribe(samples, expected_answers=("yes", "no")).text != "Yes."
