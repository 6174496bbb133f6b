"""Runs a tiny generated Llama on a GPU engine and on the CPU: prefill, captured steps, rollback and eviction."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from duplexrt.engines.factory import create_engine
from duplexrt.models.decoder import GRAPH_FILE, Decoder, DecoderStream
from duplexrt.utils.arrays import Floats
from duplexrt_export.architectures.llama import LlamaGraph
from duplexrt_export.bundle import TARGETS
from duplexrt_export.checkpoints.reader import Checkpoint, save_embeddings

WIDTH, LAYERS = 256, 2
MAX_RELATIVE_ERROR = 0.01


def check_decoder(target: str, model_directory: Path) -> bool:
    model = _create_random_llama(model_directory)
    save_embeddings(model_directory, model.read_embeddings())
    ops = TARGETS[target].get_decoder_target()(model_directory / GRAPH_FILE, "int4_blocks")
    x, positions = ops.add_decoder_inputs(WIDTH)
    rope = model.add_rope_tables(ops)
    for index in range(LAYERS):
        x = model.build_layer(ops, x, positions, rope, index, cache_index=index)
    ops.add_output("logits", model.build_head(ops, ops.gather_logit_rows(x)))
    ops.save()
    expected = _run_schedule(Decoder(create_engine("cpu"), model_directory, model.spec))
    decoder = Decoder(create_engine(target), model_directory, model.spec)
    # The second stream reuses the first one's buffers and CUDA graph.
    error = max(np.abs(_run_schedule(decoder) - expected).max() for _ in range(2)) / np.abs(expected).max()
    print(
        f"{decoder.graph.device}: {error:.2%} from the CPU's result, where the limit is {MAX_RELATIVE_ERROR:.0%}"
    )
    stream, kernels = DecoderStream(decoder, 16), decoder.graph.kernels
    (logits,), bias = stream.run_on_device(range(5), 5), np.linspace(0, 1, WIDTH - 3, dtype=np.float32)
    expected_tokens = (kernels.copy_to_host(logits)[:, : len(bias)] + bias).argmax(axis=1).tolist()
    tokens = kernels.select_tokens(logits, kernels.copy_to_device(bias))
    print(f"Greedy tokens: {tokens} on the device, {expected_tokens} on the host")
    return bool(error <= MAX_RELATIVE_ERROR and tokens == expected_tokens)


def _run_schedule(decoder: Decoder) -> Floats:
    stream, tokens = DecoderStream(decoder, 48), iter(range(WIDTH))
    logits = []
    for token_count in 9, 1, 1, 1, 14, 1, 1, 17, 1, 1, 1, 12, 1, 1:
        stream.feed_tokens([0])
        stream.window.rollback(stream.window.length - 1)
        logits.append(stream.feed_tokens([next(tokens) for _ in range(token_count)], token_count))
        stream.window.close_unit()
    return np.concatenate(logits)


def _create_random_llama(model_directory: Path) -> LlamaGraph:
    rng = np.random.default_rng(0)
    row_counts = {"self_attn.k": 128, "self_attn.v": 128} | dict.fromkeys(
        ["self_attn.q", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"], WIDTH
    )
    tensors = {
        "model.norm.weight": np.ones(WIDTH),
        "model.embed_tokens.weight": rng.normal(0, 0.1, (WIDTH, WIDTH)),
    }
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        tensors |= {
            f"{layer}.{name}_proj.weight": rng.normal(0, 0.08, (row_count, WIDTH))
            for name, row_count in row_counts.items()
        }
        tensors |= {
            f"{layer}.{name}_layernorm.weight": np.ones(WIDTH) for name in ("input", "post_attention")
        }
    save_file(
        {name: tensor.astype(np.float16) for name, tensor in tensors.items()},
        model_directory / "model.safetensors",
    )
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    (model_directory / "config.json").write_text(json.dumps(config))
    return LlamaGraph(Checkpoint(model_directory))
