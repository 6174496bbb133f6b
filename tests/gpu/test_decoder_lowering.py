"""Checks of the decoder graphs of the GPU targets that run on the CPU."""

from itertools import pairwise

import numpy as np
import onnx
import pytest
import torch
import transformers
from helpers.export import export_models
from helpers.tiny_models import export_test_bundle, write_chat_model
from onnx import numpy_helper
from operators import assert_cuda_decoder_compatible, assert_tensorrt_10_3_compatible, get_attributes

from duplexrt.engines.ort_loader import import_onnx_runtime
from duplexrt.models.decoder import GRAPH_FILE, DecoderStream
from duplexrt.models.llm import LanguageModel
from duplexrt.models.whisper import ENCODER_FILE
from duplexrt_export.architectures import llama

TOKENS = np.random.default_rng(0).integers(0, 256, 48)
MAX_NODES_PER_LAYER = 14
MAX_READ_RATIO = 1.15
# A block of 32 has a float16 scale and a 4-bit zero point.
INT4_BYTES_PER_WEIGHT = (32 * 4 + 16 + 4) / 32 / 8
ODD_VOCABULARY_SIZE = 261


def export_decoder(directory, target, precision):
    """Export the checkpoint in `directory / "model"`, and return the model's directory in the bundle."""
    sources = {"language_model": directory / "model"}
    bundle = export_test_bundle(sources, directory / "bundle", precision=precision, target=target)
    return bundle.get_model_directory("language_model")


def compute_logits(engine, model_directory):
    """Run a prefill, two decode steps and a second prefill."""
    stream = DecoderStream(LanguageModel(engine, model_directory).decoder, 64)
    chunks = np.split(TOKENS, [20, 21, 22])
    return np.concatenate([stream.feed_tokens(chunk.tolist(), len(chunk)) for chunk in chunks])


def compute_reference_logits(model):
    return model(torch.tensor(TOKENS)[None]).logits[0].detach().numpy()


def count_nodes_per_layer(path):
    nodes = onnx.load(path, load_external_data=False).graph.node
    indexes = [index for index, node in enumerate(nodes) if node.op_type == "GroupQueryAttention"]
    return [end - start for start, end in pairwise(indexes)]


def count_bytes_per_step(path, spec, length, capacity):
    """Sum the inputs that each node reads in a decode step at position `length`."""
    model = onnx.load(path)
    graph = model.graph
    del graph.output[:]
    names = [name for node in graph.node for name in node.output if name]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    cache = np.zeros((1, spec.kv_heads, capacity, spec.head_size), np.float16)
    tensors = {value.name: cache for value in graph.input} | {
        "embeddings": np.ones((1, 1, graph.input[0].type.tensor_type.shape.dim[2].dim_value), np.float32),
        "positions": np.array([[length]]),
        "logit_rows": np.array([0]),
    }
    session = import_onnx_runtime().InferenceSession(model.SerializeToString())
    tensors |= zip(names, session.run(None, tensors), strict=True)
    tensors |= {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    byte_count = 0
    for node in graph.node:
        for index, name in enumerate(node.input):
            if not name or node.op_type == "Shape":
                continue
            tensor = tensors[name]
            if node.op_type == "GroupQueryAttention" and index in (3, 4):
                tensor = tensor[:, :, : length + 1]  # The filled rows of a cache.
            elif node.op_type == "GroupQueryAttention" and index in (7, 8):
                tensor = tensor[length]  # One row of a RoPE table.
            byte_count += tensor.nbytes
    return byte_count


def write_large_activation_model(directory):
    """Write a Llama whose residual stream and SwiGLU outputs exceed the float16 range, and grow by layer."""
    model = write_chat_model(directory, "llama3", 3)
    model.model.embed_tokens.weight.data *= 30_000
    # Each layer overflows in a different way: in the SwiGLU product, after it, and before it.
    mlp_factors = [{"gate_proj": 200, "up_proj": 200}, {"down_proj": 120_000}, {"up_proj": 240_000}]
    for layer, factors in zip(model.model.layers, mlp_factors, strict=True):
        for parameter in layer.self_attn.o_proj.parameters():
            parameter.data *= 30_000
        for name, factor in factors.items():
            layer.mlp.get_submodule(name).weight.data *= factor
    model.config.rms_norm_eps = 1e8  # Large enough that a wrongly scaled epsilon changes the logits.
    model.save_pretrained(directory)
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


def test_cuda_decoder_matches_transformers_beyond_float16_range(engine, tmp_path):
    reference = write_large_activation_model(tmp_path / "model")
    hidden_states = reference(torch.tensor(TOKENS)[None], output_hidden_states=True).hidden_states
    assert hidden_states[2].abs().max() > np.finfo(np.float16).max
    directory = export_decoder(tmp_path, "cuda", "float")
    np.testing.assert_allclose(
        compute_logits(engine, directory), compute_reference_logits(reference), atol=0.02
    )
    bias_count = 2  # This architecture has biases on its attention projections, and the default LLM has none.
    assert max(count_nodes_per_layer(directory / GRAPH_FILE)) <= MAX_NODES_PER_LAYER + bias_count


def test_cuda_decode_step_reads_only_weights_and_filled_cache(engine, tmp_path):
    reference = write_chat_model(tmp_path / "model")
    directory = export_decoder(tmp_path, "cuda", "int4")
    path, spec = directory / GRAPH_FILE, LanguageModel(engine, directory).decoder.spec
    assert_cuda_decoder_compatible(path)
    assert max(count_nodes_per_layer(path)) <= MAX_NODES_PER_LAYER
    weight_count = sum(
        layer.weight.numel() for layer in reference.modules() if isinstance(layer, torch.nn.Linear)
    )
    weight_bytes, filled_cache_bytes = (
        weight_count * INT4_BYTES_PER_WEIGHT,
        2 * np.prod(spec.get_cache_shape(101)),
    )
    byte_count = count_bytes_per_step(path, spec, length=100, capacity=1536)
    assert weight_bytes <= byte_count - filled_cache_bytes <= MAX_READ_RATIO * weight_bytes


@pytest.mark.parametrize("head_size", [20, 24])
def test_cuda_decoder_matches_transformers_without_fused_rope(head_size, engine, tmp_path):
    config = write_chat_model(tmp_path / "model", "qwen3").config
    config.head_dim = head_size
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in reference.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.08)
    reference.save_pretrained(tmp_path / "model")
    directory = export_decoder(tmp_path, "cuda", "float")
    assert_cuda_decoder_compatible(directory / GRAPH_FILE)
    np.testing.assert_allclose(
        compute_logits(engine, directory), compute_reference_logits(reference), atol=0.02
    )


@pytest.mark.parametrize("shard_count", [1, 3])
@pytest.mark.parametrize(
    ("target", "assert_compatible"),
    [("tensorrt", assert_tensorrt_10_3_compatible), ("cuda", assert_cuda_decoder_compatible)],
)
def test_int4_head_supports_odd_vocabulary(
    target, assert_compatible, shard_count, engine, build_tensorrt_engine, tmp_path, monkeypatch
):
    reference = write_chat_model(tmp_path / "model", "llama", 1)
    reference.resize_token_embeddings(ODD_VOCABULARY_SIZE, mean_resizing=False)
    reference.lm_head.weight.data.normal_(0, 0.08)
    reference.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(llama, "MAX_MATMUL_WEIGHTS", reference.lm_head.weight.numel() // shard_count)
    directory = export_decoder(tmp_path, target, "int4")
    assert_compatible(directory / GRAPH_FILE)
    actual, expected = compute_logits(engine, directory), compute_reference_logits(reference)
    assert actual.shape == expected.shape
    relative_errors = np.linalg.norm(actual - expected, axis=0) / np.linalg.norm(expected, axis=0)
    assert relative_errors.max() < 0.6  # A missing or misplaced column has an error of 1 or more.
    if target == "tensorrt":
        assert build_tensorrt_engine(directory / GRAPH_FILE) > 0
    else:  # Concat can be captured only if its inputs have equal sizes.
        matmuls = [
            node for node in onnx.load(directory / GRAPH_FILE).graph.node if node.op_type == "MatMulNBits"
        ]
        assert len({get_attributes(node)["N"] for node in matmuls[-shard_count:]}) == 1


def test_hybrid_target_lowers_whisper_encoder_for_tensorrt_and_decoder_for_cuda(tmp_path):
    bundle = export_models(tmp_path, "int4", "hybrid", recogniser="openai/whisper-tiny")
    directory = bundle.get_model_directory("recogniser")
    assert_tensorrt_10_3_compatible(directory / ENCODER_FILE)
    assert_cuda_decoder_compatible(directory / GRAPH_FILE)
    assert bundle.manifest.models["recogniser"].checks["divergence_nats"] < 0.01
