"""Compares the optimized models with their reference forms, on real weights."""

from pathlib import Path
from pydoc_data.topics import topics

import jiwer
import numpy as np
import pytest
import torch
import transformers
from helpers.harness import run_conversation
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from duplexrt import Config, load_config
from duplexrt.audio.resample import resample_audio
from duplexrt.models.decoder import DecoderStream
from duplexrt.models.llm import LanguageModel
from duplexrt.models.piper import Piper
from duplexrt.models.whisper import Whisper, WhisperStream
from duplexrt.pipelines.bundle_resolver import get_model_sources
from duplexrt.utils.arrays import log_softmax
from duplexrt.utils.steps import run_to_completion

QUESTIONS_DIRECTORY = Path(__file__).parents[1] / "data" / "questions"
SOURCES = get_model_sources(Config())
normalize = EnglishTextNormalizer({})


def compute_wer_percent(references, transcripts):
    return 100 * jiwer.wer(list(map(normalize, references)), list(map(normalize, transcripts)))


@pytest.fixture
def stride(full_length):
    return 1 if full_length else 7


@pytest.fixture
def tolerance_scale(full_length):
    """A subsample is noisier than the full set, so its limits are wider by this factor."""
    return 1 if full_length else 2.5


@pytest.fixture(scope="module")
def asr(bundle, engine):
    return WhisperStream(Whisper(engine, bundle.get_model_directory("recogniser")), "en")


def test_asr_wer_matches_padded_whisper(asr, load_recordings, record_metric, stride, tolerance_scale):
    audio, entries = zip(*load_recordings("asr_en")[::stride], strict=True)
    processor = transformers.WhisperProcessor.from_pretrained(SOURCES["recogniser"])
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(SOURCES["recogniser"])
    features = processor(list(audio), sampling_rate=16_000, return_tensors="pt").input_features
    tokens = [row for batch in features.split(8) for row in reference.generate(batch, language="en")]
    references = [entry["text"] for entry in entries]
    texts = [asr.transcribe(samples).text for samples in audio]
    actual = compute_wer_percent(references, texts)
    padded = compute_wer_percent(references, processor.batch_decode(tokens, skip_special_tokens=True))
    record_metric(f"word error: {actual:.1f}%, padded {padded:.1f}%")
    assert actual <= padded + tolerance_scale
    assert all(
        len(text.split()) <= 1.3 * len(expected_text.split()) + 3
        for text, expected_text in zip(texts, references, strict=True)
    )


def test_asr_transcript_is_unchanged_by_draft_tokens(asr, load_recordings, stride, tolerance_scale):
    plain, drafted = [], []
    for samples, _ in load_recordings("asr_en")[::stride]:
        draft = asr.transcribe(samples[: len(samples) * 2 // 3]).tokens
        plain.append(asr.transcribe(samples).text)
        drafted.append(run_to_completion(asr.transcribe_steps(samples, draft)).text)
    assert compute_wer_percent(plain, drafted) < 2 * tolerance_scale


def test_quantized_llm_perplexity_is_close_to_float(bundle, engine, record_metric, stride, tolerance_scale):
    model = LanguageModel(engine, bundle.get_model_directory("language_model"))
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        SOURCES["language_model"], dtype=torch.float32
    )
    passages = [model.encode(" ".join(topics[name].split()))[:256] for name in sorted(topics)[:: 6 * stride]]

    def compute_perplexity(compute_logits):
        scores = [
            log_softmax(compute_logits(passage))[np.arange(len(passage) - 1), passage[1:]]
            for passage in passages
        ]
        return np.exp(-np.concatenate(scores).mean())

    actual = compute_perplexity(
        lambda tokens: DecoderStream(model.decoder, 256).feed_tokens(tokens, len(tokens))
    )
    with torch.no_grad():
        float_perplexity = compute_perplexity(
            lambda tokens: reference(torch.tensor([tokens])).logits[0].numpy()
        )
    record_metric(f"perplexity: {actual:.2f}, float {float_perplexity:.2f}")
    assert actual <= (1 + 0.1 * tolerance_scale) * float_perplexity


async def test_streamed_tts_wer_matches_whole_sentence_tts(
    assistant, asr, bundle, engine, record_metric, stride, tolerance_scale
):
    sentences = [
        fact
        for name in ("cafe", "hotel", "museum")
        for fact in load_config(QUESTIONS_DIRECTORY / f"{name}.toml").fact_list
    ][::stride]
    tts = Piper(engine, bundle.get_model_directory("voice"))
    unstreamed = [resample_audio(tts.synthesize(text), tts.spec.rate_hz, 16_000) for text in sentences]
    streamed = [(await run_conversation(assistant, initial_reply=text)).speaker_samples for text in sentences]
    actual, baseline = (
        compute_wer_percent(sentences, [asr.transcribe(samples).text for samples in audio])
        for audio in (streamed, unstreamed)
    )
    record_metric(f"transcribed back: {actual:.1f}% streamed, {baseline:.1f}% whole")
    assert actual <= baseline + 2 * tolerance_scale
