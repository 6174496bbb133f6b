"""Benchmarks the `vision` profile's time to first token against transformers, on one image."""

from importlib import import_module
from pathlib import Path

import torch
from timing import ENGINE, compare_timings

from duplexrt import Config
from duplexrt.bundles.profile import load_profile
from duplexrt.config import Models
from duplexrt.models.llm import LanguageModel
from duplexrt.models.siglip import Siglip
from duplexrt.pipelines.bundle_resolver import open_bundle
from duplexrt.pipelines.cascade.vision_responder import ImageContext
from duplexrt.utils.arrays import Floats
from duplexrt.utils.steps import run_to_completion
from duplexrt.video.frames import Frame
from duplexrt_tools.commands.export import ensure_bundle

QUESTION = "What am I holding?"


def bench_vision(_: Path, __: Path, ___: Floats) -> None:
    ensure_bundle(config := Config(models=Models(profile="vision")))
    bundle, profile, image = (
        open_bundle(config),
        load_profile("vision"),
        import_module("skimage.data").coffee(),
    )
    image_context = ImageContext(
        LanguageModel(ENGINE, bundle.get_model_directory("language_model")),
        Siglip(ENGINE, bundle.get_model_directory("vision_encoder")),
    )
    name, transformers = profile.models["language_model"], import_module("transformers")
    revision = {"revision": profile.revisions[name]}
    # Use one tile, as duplexrt does. The processor's default of up to 17 tiles is many times slower.
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(
        name, do_image_splitting=False, do_resize=False, **revision
    )
    image_tokens = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    prompt = f"<|im_start|>User:{image_tokens}{QUESTION}<end_of_utterance>\nAssistant:"
    tokens = transformers.AutoTokenizer.from_pretrained(name, **revision)(prompt, return_tensors="pt")

    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(
        name, dtype=torch.float32, **revision
    )

    def run_transformers() -> None:
        model(**tokens, **processor(images=[image], return_tensors="pt"), logits_to_keep=1)

    def run_duplexrt(prefill_image: bool) -> None:
        if prefill_image:
            run_to_completion(image_context.prefill_frame((Frame(0, image),)))
        next(image_context.generate_reply(QUESTION, {}, 1))

    cases = {
        "transformers, float32": run_transformers,
        "duplexrt, from the picture": lambda: run_duplexrt(prefill_image=True),
        "duplexrt, with the frame read while the user spoke": lambda: run_duplexrt(prefill_image=False),
    }
    compare_timings("The first token of an answer about a photograph", cases, call_count=2)
