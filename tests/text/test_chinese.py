"""Mandarin support: ASR, turn detection, clause splitting and fact retrieval."""

import re

import jiwer
import pytest
from rich.progress import Progress

from duplexrt import Config, DuplexError, open_assistant
from duplexrt.bundles.manifest import Bundle
from duplexrt.bundles.profile import get_language_code
from duplexrt.config import Models
from duplexrt.dialogue.fact_retriever import FactRetriever
from duplexrt.models.sentence_encoder import SentenceEncoder
from duplexrt.models.whisper import Whisper, WhisperStream
from duplexrt.pipelines.bundle_resolver import get_model_sources
from duplexrt.text.clause_splitter import MAX_CLAUSE_CHARACTERS, split_clauses
from duplexrt.text.words import join_words, split_words
from duplexrt.turn_detection import barge_in
from duplexrt.turn_detection.endpointing import extract_features, predict_end_of_turn
from duplexrt_export.bundle import export_bundle

pytestmark = pytest.mark.slow

MANDARIN_CONFIG = Config(models=Models(profile="zh"))


def test_whisper_mandarin_character_error_rate_is_below_limit(bundle, engine, load_recordings, record_metric):
    asr = WhisperStream(
        Whisper(engine, bundle.get_model_directory("recogniser")), get_language_code(MANDARIN_CONFIG)
    )
    audio, entries = zip(*load_recordings("asr_zh"), strict=True)
    texts = [re.sub(r"\W", "", asr.transcribe(samples).text) for samples in audio]
    error_rate = jiwer.cer([entry["text"] for entry in entries], texts)
    record_metric(f"Mandarin character error_rate: {error_rate:.1%}")
    assert error_rate < 0.3


@pytest.mark.parametrize("text", ["嗯", "嗯嗯。", "对，对。", "好的", "是的。", "哦，明白了"])
def test_mandarin_acknowledgement_is_backchannel(text):
    assert barge_in.is_backchannel(text)


@pytest.mark.parametrize(
    ("text", "is_stop_request"),
    [("停。", True), ("等一下", True), ("不对", False), ("停车场在哪里？", False)],
)
def test_mandarin_barge_in_is_not_backchannel(text, is_stop_request):
    assert not barge_in.is_backchannel(text)
    assert barge_in.ends_with_stop_request(text) == is_stop_request


def test_endpointing_scores_mandarin_question_above_fragment():
    question_probability, fragment_probability = (
        predict_end_of_turn(extract_features(0.5, text, 0, ""))
        for text in ("你们几点关门？", "我想要一杯咖啡和")
    )
    assert question_probability > 0.8 > 0.4 > fragment_probability


def test_text_without_spaces_splits_into_clauses_and_words():
    text = "博物馆一共有三层，一楼是绘画展厅，二楼是雕塑展厅。门票3.50元！"
    clauses = list(split_clauses(text))
    assert (clauses[0], clauses[-1], "".join(clauses)) == ("博物馆一共有三层，", "门票3.50元！", text)
    assert join_words(split_words(text)) == text
    assert max(map(len, split_clauses("很" * 500))) <= MAX_CLAUSE_CHARACTERS


def test_zh_profile_retriever_matches_chinese_facts(engine, tmp_path):
    export_bundle(
        "zh",
        {"retriever": get_model_sources(MANDARIN_CONFIG)["retriever"]},
        tmp_path / "zh",
        Progress(disable=True),
    )
    facts = ["我们每天晚上九点关门。", "洗手间在二楼电梯旁边。", "成人门票五十元。"]
    retriever = FactRetriever(
        SentenceEncoder(engine, Bundle(tmp_path / "zh").get_model_directory("retriever")), facts
    )
    matches = [
        retriever.find_match(question).text
        for question in ("你们几点关门？", "厕所在哪里？", "一张票多少钱？")
    ]
    assert matches == facts
    assert retriever.find_match("你好。") is None


async def test_open_assistant_rejects_language_unsupported_by_tts(bundle):
    with pytest.raises(DuplexError, match="the voice speaks `en`"):
        async with open_assistant(Config(language="zh")):
            pass
