"""The `vision` profile, with SmolVLM's real weights and real photographs."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from helpers.cli import read_events, run_cli, write_wav
from helpers.export import export_models
from helpers.harness import make_silence, open_assistant_sync, open_harness
from PIL import Image
from rich.progress import Progress
from safetensors.torch import load_file, save_file
from skimage import data
from transformers import AutoTokenizer, Idefics3ForConditionalGeneration, Idefics3ImageProcessorPil

from duplexrt import Config
from duplexrt._kernels import MEDIA_ID
from duplexrt.bundles.profile import load_profile
from duplexrt.config import Models
from duplexrt.events import ReplyEnded
from duplexrt.models.decoder import DecoderStream
from duplexrt.models.llm import LanguageModel
from duplexrt.models.siglip import Siglip, extract_patches
from duplexrt_export.checkpoints.download import download_model
from duplexrt_tools.commands.export import ensure_bundle

CONFIG = Config(models=Models(profile="vision"), facts=("The shop closes at six.",))

# Each has an image, a question and the accepted answers. Without --full-length, only the first two are asked.
QUESTIONS = [
    (data.coffee, "What am I holding?", ("you are holding a cup", "you are holding a coffee")),
    (data.astronaut, "What colour is her suit?", ("orange",)),
    (data.chelsea, "What animal is this?", ("cat",)),
    (data.coffee, "What colour is the saucer?", ("red", "brown")),
    (data.rocket, "What do you see?", ("rocket", "launch")),
    (data.camera, "What is he holding?", ("camera",)),
]


@pytest.fixture(scope="module")
def vision_assistant(bundle):
    ensure_bundle(CONFIG)
    with open_assistant_sync(CONFIG) as assistant:
        yield assistant


@pytest.fixture
def checkpoint(full_length, tmp_path):
    """Return SmolVLM's directory. Without --full-length, it is a copy with only three layers of each transformer."""
    profile = load_profile("vision")
    source = download_model(
        "vision_encoder", profile.models["vision_encoder"], profile, Progress(disable=True)
    )
    if full_length:
        return source.path
    directory = shutil.copytree(
        source.path, tmp_path / "checkpoint", ignore=shutil.ignore_patterns("*.safetensors")
    )
    config = json.loads((directory / "config.json").read_bytes())
    config["text_config"]["num_hidden_layers"] = config["vision_config"]["num_hidden_layers"] = 3
    (directory / "config.json").write_text(json.dumps(config))
    weights = load_file(source.path / "model.safetensors")
    first_layers = {
        name: tensor for name, tensor in weights.items() if not re.search(r"layers\.(?![0-2]\.)", name)
    }
    save_file(first_layers, directory / "model.safetensors", {"format": "pt"})
    return directory


def test_float_graphs_match_transformers(checkpoint, engine, tmp_path, full_length):
    question = "What is this?"
    bundle = export_models(tmp_path, language_model=checkpoint, vision_encoder=checkpoint)
    llm = LanguageModel(engine, bundle.get_model_directory("language_model"))
    encoder = Siglip(engine, bundle.get_model_directory("vision_encoder"))
    reference = Idefics3ForConditionalGeneration.from_pretrained(checkpoint, dtype=torch.float32)
    processor = Idefics3ImageProcessorPil.from_pretrained(
        checkpoint, do_image_splitting=False, do_resize=False
    )
    image_text = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    prompt = f"<|im_start|>User:{image_text}{question}<end_of_utterance>\nAssistant:"
    reference_inputs = AutoTokenizer.from_pretrained(checkpoint)(prompt, return_tensors="pt")
    image_tokens = [*encoder.spec.prefix_tokens, *[MEDIA_ID] * 64, *encoder.spec.suffix_tokens]
    tokens = image_tokens + llm.encode(question) + llm.chat.after_user
    for image in [data.chelsea(), data.coffee()] if full_length else [data.chelsea()]:
        pixels = processor(images=[image], return_tensors="pt")
        patches = extract_patches(encoder.spec.scaling, image, (32, 32))
        actual_pixels = patches.reshape(32, 32, 3, 16, 16).transpose(2, 0, 3, 1, 4)
        np.testing.assert_allclose(actual_pixels.ravel(), pixels["pixel_values"].ravel(), atol=1e-6)
        with torch.inference_mode():
            expected_logits = reference(**reference_inputs, **pixels).logits[0, -8:]
        logits = DecoderStream(llm.decoder, 128).feed_tokens(tokens, 8, encoder.encode(image))
        np.testing.assert_allclose(logits, expected_logits, atol=5e-3)


async def test_vision_responder_answers_questions_about_current_frame(
    vision_assistant, full_length, record_metric
):
    questions = QUESTIONS if full_length else QUESTIONS[:2]
    async with open_harness(vision_assistant) as harness:
        for count, (load_image, question, _) in enumerate(questions, 1):
            harness.conversation.see(load_image())
            harness.conversation.send_text(question)
            await harness.wait_for_event(ReplyEnded, count)
        for question in "When does the shop close?", "What am I holding?":
            harness.conversation.send_text(question)
            await harness.run_until_idle()
            harness.conversation.reset()
    *answers, fact_reply, no_frame_reply = harness.get_texts(ReplyEnded)
    record_metric(f"vision: {answers}")
    for answer, (_, _, accepted_answers) in zip(answers, questions, strict=True):
        assert any(accepted in answer.lower() for accepted in accepted_answers), answers
    assert (fact_reply, no_frame_reply) == ("The shop closes at six.", "I can't see anything right now.")


async def test_frame_is_encoded_once_during_user_speech(vision_assistant, synthesize_user, monkeypatch):
    encode_times_s, encode_steps = [], Siglip.encode_steps

    def record_encode_time(encoder, image):
        encode_times_s.append(harness.now_s)
        return encode_steps(encoder, image)

    monkeypatch.setattr(Siglip, "encode_steps", record_encode_time)
    speech = np.concatenate([make_silence(1), synthesize_user("What animal is this?")])
    async with open_harness(vision_assistant) as harness:
        for segment in np.array_split(speech, 12):
            harness.conversation.see(data.chelsea())
            await harness.push_audio(segment)
        await harness.run_until_idle()
    assert "cat" in harness.get_texts(ReplyEnded)[0].lower()
    assert len(encode_times_s) == 1
    assert encode_times_s[0] < len(speech) / 16_000 - 0.7


def test_talk_command_answers_from_image_file(vision_assistant, synthesize_user, tmp_path):
    Image.fromarray(data.chelsea()).save(tmp_path / "cat.JPG")
    question = write_wav(tmp_path / "question.wav", synthesize_user("What animal is this?"))
    run_cli("talk", question, "--profile", "vision", "--video", tmp_path / "cat.JPG", "-o", tmp_path / "out")
    assert "cat" in read_events(tmp_path / "out", "reply.ended")[0]["text"].lower()
