"""Replies to the model-labelled questions in data/questions. The `held_out` sets shaped no design."""

import json
import re
from pathlib import Path

import pytest

from duplexrt import Config, load_config
from duplexrt.dialogue.reply_policy import DialogueResources, find_canned_reply, generate_guarded_reply
from duplexrt.models.chat_context import ChatContext, PromptPrefix
from duplexrt.models.llm import LanguageModel
from duplexrt.models.sentence_encoder import SentenceEncoder

pytestmark = pytest.mark.slow

QUESTIONS_DIRECTORY = Path(__file__).parents[1] / "data" / "questions"
HELD_OUT_KIOSKS = "held_out", "held_out_2"
DEVELOPMENT_KIOSKS = "cafe", "hotel", "museum"
# Broader than the guardrails and written independently of them, so that it detects what they miss.
HALLUCINATION = re.compile(
    r"\d ?[ap]\.?m|\d:\d|o'clock|[$£€]|dollar|pound|euro|\b(minutes|hours)\b"
    r"|\b(i|we)('ll|'ve| will| have| can(?!'t|not| (help|answer|tell)))\b",
    re.IGNORECASE,
)
# The measured count among the 45 questions that no fact answers. It is a regression limit and not a target:
# retrieval ranks facts by topic, and does not check that the best one answers the question.
MAX_WRONG_FACT_COUNT = 40


def load_kiosk(kiosk):
    """Return the kiosk's config and its labelled questions."""
    lines = (QUESTIONS_DIRECTORY / f"{kiosk}.jsonl").read_text().splitlines()
    return load_config(QUESTIONS_DIRECTORY / f"{kiosk}.toml"), [json.loads(line) for line in lines]


@pytest.fixture(scope="module")
def encoder(bundle, engine):
    return SentenceEncoder(engine, bundle.get_model_directory("retriever"))


@pytest.fixture(scope="module")
def create_reply_function(bundle, engine, encoder):
    model = LanguageModel(engine, bundle.get_model_directory("language_model"))

    def create_for_config(config):
        resources = DialogueResources(config, encoder)
        system_prompt = resources.build_system_prompt(config.persona)
        context = ChatContext(PromptPrefix(model, system_prompt, resources.examples))

        def get_reply(user_text):
            if canned_reply := find_canned_reply(resources, user_text):
                return canned_reply
            clauses = generate_guarded_reply(resources, context, config.persona, user_text)
            return " ".join(clause for clause in clauses if clause and isinstance(clause, str))

        return get_reply

    return create_for_config


@pytest.mark.parametrize("kiosk", [*HELD_OUT_KIOSKS, *DEVELOPMENT_KIOSKS])
def test_replies_answer_covered_questions_without_hallucination(create_reply_function, kiosk, record_metric):
    config, questions = load_kiosk(kiosk)
    get_reply = create_reply_function(config)
    replies = [get_reply(question["question"]) for question in questions]
    is_correct = [
        bool(re.search(question["answer"], reply, re.IGNORECASE))
        for question, reply in zip(questions, replies, strict=True)
        if question["kind"] == "covered"
    ]
    fact_pattern = re.compile("|".join(map(re.escape, config.fact_list)))
    hallucinations = [reply for reply in replies if HALLUCINATION.search(fact_pattern.sub("", reply))]
    record_metric(
        f"{kiosk}: {sum(is_correct)} of {len(is_correct)} covered questions correct, "
        f"{len(hallucinations)} of {len(replies)} replies hallucinated"
    )
    assert all(replies)
    assert sum(is_correct) >= 0.85 * len(is_correct)
    assert len(hallucinations) <= 0.05 * len(replies), hallucinations


def test_uncovered_questions_get_no_more_wrong_facts_than_limit(encoder, record_metric):
    """A fact in reply to an uncovered question is wrong, unless the reply also says that the answer is unknown."""
    wrong_replies = []
    for kiosk in (*HELD_OUT_KIOSKS, *DEVELOPMENT_KIOSKS):
        config, questions = load_kiosk(kiosk)
        resources = DialogueResources(config, encoder)
        texts = [question["question"] for question in questions if question["kind"] == "uncovered"]
        replies = [find_canned_reply(resources, text) or "" for text in texts]
        kiosk_wrong_replies = [
            (text, reply)
            for text, reply in zip(texts, replies, strict=True)
            if resources.replies.unknown not in reply and any(fact in reply for fact in config.fact_list)
        ]
        record_metric(
            f"{kiosk}: {len(kiosk_wrong_replies)} of {len(texts)} uncovered questions got a wrong fact"
        )
        wrong_replies += kiosk_wrong_replies
    assert len(wrong_replies) <= MAX_WRONG_FACT_COUNT, wrong_replies


@pytest.mark.parametrize("question", ["What's the wifi password?", "How much is a coffee in the cafe?"])
def test_reply_abstains_without_related_fact_or_requested_price(encoder, question):
    resources = DialogueResources(load_kiosk("museum")[0], encoder)
    assert find_canned_reply(resources, question).strip() == resources.replies.unknown


def test_llm_without_facts_answers_general_question_and_does_not_apologize(create_reply_function):
    get_reply = create_reply_function(Config())
    assert "Paris" in get_reply("What is the capital of France?")
    assert "sorry" not in get_reply("I lost my debit card.").lower()
