"""Saves the eager models in upstream's checkpoint layouts, with tokenizers and configs from the tiny checkpoints."""

import json
import shutil
from pathlib import Path
from typing import Any

import eager
import torch
import yaml


def write_soulx(model: eager.EagerSoulx, reference_directory: Path, output_directory: Path) -> None:
    _copy_without_weights(reference_directory / "soulx-duplug/pretrained_models", output_directory)
    sizes = eager.TOKENIZER_SIZES | {"quantize_position": eager.TOKENIZER_LAYERS}
    _update_json(output_directory / "glm-4-voice-tokenizer/config.json", sizes)
    _update_json(next(output_directory.glob("Qwen3*/config.json")), eager.SOULX_SIZES)
    torch.save(model.get_state_dict(), output_directory / "SoulX-Duplug/SoulX-Duplug-0.6B-Bilingual.pth")


def write_minimind(
    model: eager.EagerMiniMind,
    encoder: eager.EagerSenseVoice,
    reference_directory: Path,
    output_directory: Path,
) -> None:
    _copy_without_weights(reference_directory / "minimind-o/minimind-3o", output_directory / "minimind-3o")
    talker_sizes = {
        "talker_hidden_size": eager.THINKER_SIZES["hidden_size"],
        "num_talker_hidden_layers": eager.TALKER_LAYERS,
    }
    other_sizes = {
        "bridge_layer": eager.BRIDGE_LAYER,
        "audio_hidden_size": eager.SENSE_VOICE_SIZES["output_size"],
    }
    _update_json(
        output_directory / "minimind-3o/config.json", eager.THINKER_SIZES | talker_sizes | other_sizes
    )
    weights = model.model.state_dict()
    for name, tensor in weights.items():
        if "lm_head" in name and len(tensor) == eager.AUDIO_VOCABULARY:
            tensor[2048:] = 0  # no codebook may sample a stop code by chance
    torch.save(weights, output_directory / "minimind-3o/pytorch_model.bin")

    shutil.copytree(
        reference_directory / "minimind-o/model/siglip2-base-p32-256-ve", output_directory / "siglip"
    )
    _copy_without_weights(
        reference_directory / "minimind-o/model/SenseVoiceSmall",
        asr_directory := output_directory / "SenseVoiceSmall",
    )
    settings = yaml.safe_load((asr_directory / "config.yaml").read_bytes())
    settings["encoder_conf"] |= eager.SENSE_VOICE_SIZES
    (asr_directory / "config.yaml").write_text(yaml.safe_dump(settings))
    torch.save(encoder.encoder.state_dict(prefix="encoder."), asr_directory / "model.pt")


def _copy_without_weights(source_directory: Path, output_directory: Path) -> None:
    ignore_weights = shutil.ignore_patterns("*.safetensors", "*.pth", "*.pt", "*.bin")
    shutil.copytree(source_directory, output_directory, ignore=ignore_weights, copy_function=shutil.copyfile)


def _update_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))
