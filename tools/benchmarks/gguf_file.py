"""Writes a SmolLM2 checkpoint in llama.cpp's format."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
import numpy as np
from safetensors.numpy import load_file


def write_gguf(checkpoint_directory: Path, output_path: Path) -> None:
    config, tokenizer, tokenizer_config = (
        json.loads((checkpoint_directory / f"{name}.json").read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer, vocabulary = gguf.GGUFWriter(output_path, "llama"), tokenizer["model"]["vocab"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [3 if index < len(tokenizer["added_tokens"]) else 1 for index in range(len(vocabulary))]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(tokenizer_config["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in load_file(checkpoint_directory / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp applies RoPE to adjacent channels, not to halves
            weight = (
                weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            )
        dtype = np.float32 if weight.ndim == 1 else np.float16
        writer.add_tensor(str(names.get_name(name, [".weight"])), weight.astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
