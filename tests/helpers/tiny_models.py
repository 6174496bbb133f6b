"""Writes small chat LLM checkpoints with random weights, in the layout of the transformers library."""

import torch
import transformers
from rich.progress import Progress
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from duplexrt.bundles.manifest import Bundle
from duplexrt_export.bundle import export_bundle

CHAT_TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ARCHITECTURES = {
    "llama": (transformers.LlamaConfig, {"tie_word_embeddings": True}),
    "llama3": (transformers.LlamaConfig, {"rope_parameters": LLAMA3_ROPE, "attention_bias": True}),
    "qwen3": (transformers.Qwen3Config, {"head_dim": 64}),
}


def write_chat_model(directory, architecture="llama", layers=2):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|open|>", "<|close|>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE
    ).save_pretrained(directory)
    config_type, options = ARCHITECTURES[architecture]
    config = config_type(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        **options,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.08)
    model.save_pretrained(directory)
    return model


def export_test_bundle(sources, directory, **options):
    export_bundle(
        "default",
        {name: str(source) for name, source in sources.items()},
        directory,
        Progress(disable=True),
        **options,
    )
    return Bundle(directory)
