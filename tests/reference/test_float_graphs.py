"""Compares exported float graphs with transformers."""

import numpy as np
import pytest
import torch
import transformers
from helpers.tiny_models import ARCHITECTURES, export_test_bundle, write_chat_model

from duplexrt import Config
from duplexrt.models.decoder import DecoderStream
from duplexrt.models.llm import LanguageModel
from duplexrt.models.sentence_encoder import SentenceEncoder
from duplexrt.pipelines.bundle_resolver import get_model_sources
from duplexrt_export.architectures.whisper import WhisperGraph
from duplexrt_export.checkpoints.reader import Checkpoint
from duplexrt_export.graph.cpu_ops import CpuOps


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_llm_logits_match_transformers_whole_and_chunked(architecture, engine, tmp_path):
    reference = write_chat_model(tmp_path / "model", architecture)
    bundle = export_test_bundle(
        {"language_model": tmp_path / "model"}, tmp_path / "bundle", precision="float"
    )
    decoder = LanguageModel(engine, bundle.get_model_directory("language_model")).decoder
    tokens = np.random.default_rng(0).integers(0, 256, 150)
    expected = reference(torch.tensor(tokens)[None]).logits[0].detach().numpy()
    for split_indexes in [], [1, 2, 40, 41, 149]:
        stream = DecoderStream(decoder, 160)
        logits = [stream.feed_tokens(chunk.tolist(), len(chunk)) for chunk in np.split(tokens, split_indexes)]
        np.testing.assert_allclose(np.concatenate(logits), expected, atol=2e-4)


def test_sentence_encoder_matches_transformers(engine, tmp_path):
    name, sentence = get_model_sources(Config())["retriever"], "Is there anywhere to leave a bicycle?"
    bundle = export_test_bundle({"retriever": name}, tmp_path / "bundle", precision="float")
    inputs = transformers.AutoTokenizer.from_pretrained(name)(sentence, return_tensors="pt")
    mean = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state[0].mean(0).detach()
    actual = SentenceEncoder(engine, bundle.get_model_directory("retriever")).encode(sentence)
    np.testing.assert_allclose(actual, mean / mean.norm(), atol=1e-5)


def test_whisper_matches_transformers_on_padded_window(engine, tmp_path):
    reference = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    reference.save_pretrained(tmp_path)
    model = WhisperGraph(Checkpoint(tmp_path))
    encoder, decoder = (CpuOps(tmp_path / name, "float") for name in ("encoder.onnx", "decoder.onnx"))
    model.build_encoder(encoder, None)
    model.build_decoder(decoder)
    mel = np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
    tokens = [50258, 50259, 50359, 50363, 440, 1036, 3847]
    memory = engine.load(encoder.save()).run({"mel": mel})[2 * model.encoder_layers :]
    names = [
        f"memory_{tensor_type}_{layer}"
        for layer in range(model.spec.layers)
        for tensor_type in ("key", "value")
    ]
    graph = engine.load(decoder.save()).bind_cache(model.spec, 16)
    graph.bind_inputs(dict(zip(names, memory, strict=True)) | {"memory_bias": np.zeros(1500, np.float32)})
    (logits,) = graph.run(
        {
            "embeddings": model.read_embeddings()[tokens][None],
            "positions": np.arange(7)[None],
            "logit_rows": np.arange(7),
        }
    )
    expected = reference(torch.tensor(mel), decoder_input_ids=torch.tensor([tokens])).logits.detach()
    np.testing.assert_allclose(logits, expected, atol=5e-3)


@pytest.mark.parametrize("target", ["tensorrt", "cuda"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_llm_logits_match_transformers_on_gpu_target(architecture, target, engine, tmp_path):
    reference = write_chat_model(tmp_path / "model", architecture)
    bundle = export_test_bundle(
        {"language_model": tmp_path / "model"}, tmp_path / "bundle", precision="float", target=target
    )
    stream = DecoderStream(LanguageModel(engine, bundle.get_model_directory("language_model")).decoder, 160)
    tokens = np.random.default_rng(0).integers(0, 256, 150)
    logits = [
        stream.feed_tokens(chunk.tolist(), len(chunk)) for chunk in np.split(tokens, [1, 2, 40, 41, 149])
    ]
    np.testing.assert_allclose(
        np.concatenate(logits), reference(torch.tensor(tokens)[None]).logits[0].detach(), atol=0.01
    )
