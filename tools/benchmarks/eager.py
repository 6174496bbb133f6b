"""SoulX-Duplug and MiniMind-O at their real sizes in eager PyTorch, with random weights.

Each call does the same computation as upstream's, built from transformers' layers where they exist.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, Qwen3Config, Qwen3Model, WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoderLayer

TOKENIZER_SIZES = {"d_model": 1280, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120}
TOKENIZER_LAYERS = 16
CODEBOOK_SIZE = 16_384
SOULX_SIZES = {
    "hidden_size": 1024,
    "num_hidden_layers": 28,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
}
THINKER_SIZES = {
    "hidden_size": 768,
    "num_hidden_layers": 8,
    "intermediate_size": 2432,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 96,
    "vocab_size": 6400,
}
TALKER_LAYERS = 4
BRIDGE_LAYER = 3
AUDIO_VOCABULARY = 2112
SENSE_VOICE_SIZES = {"output_size": 512, "attention_heads": 4, "num_blocks": 50, "tp_blocks": 20}


def group_modules(**modules: nn.Module) -> Any:
    """Return a container that gives the modules their state-dict names. It has no forward pass."""
    return nn.ModuleDict(modules)


def repeat_module(count: int, create_module: Callable[[], nn.Module]) -> nn.ModuleList:
    return nn.ModuleList(create_module() for _ in range(count))


def create_qwen3(sizes: dict[str, Any]) -> Any:
    return Qwen3Model(Qwen3Config(**sizes, rope_parameters={"rope_type": "default", "rope_theta": 1e6}))


class EagerSoulx:
    def __init__(self) -> None:
        config = WhisperConfig.from_dict(TOKENIZER_SIZES, attn_implementation="sdpa")
        width = config.d_model
        self.tokenizer = group_modules(
            conv1=nn.Conv1d(128, width, 3),
            conv2=nn.Conv1d(width, width, 3, stride=2),
            embed_positions=nn.Embedding(1500, width),
            layers=repeat_module(TOKENIZER_LAYERS, lambda: WhisperEncoderLayer(config)),
            codebook=nn.Embedding(CODEBOOK_SIZE, width),
        )
        self.projector = group_modules(
            linear1=nn.Linear(width, 2048), linear2=nn.Linear(2048, 2048), linear3=nn.Linear(2048, 1024)
        )
        self.decoder = create_qwen3(SOULX_SIZES)

    def get_state_dict(self) -> dict[str, Tensor]:
        prefixes = {"glm_tokenizer.": self.tokenizer, "audio_projector.": self.projector}
        prefixes["llm.base_model.model.model."] = self.decoder
        return {
            name: tensor
            for prefix, module in prefixes.items()
            for name, tensor in module.state_dict(prefix=prefix).items()
        }

    def run_step(self, mel: Tensor, cache: DynamicCache, text_token_count: int) -> None:
        encoder, x = self.tokenizer, mel
        for convolution in encoder.conv1, encoder.conv2:
            x = functional.gelu(convolution(functional.pad(x, (2, 0))))
        x = x.mT + encoder.embed_positions.weight[: x.shape[2]]
        for layer in encoder.layers:
            x = layer(x, None)
        nearest = torch.cdist(functional.avg_pool1d(x.mT, 4).mT[0], encoder.codebook.weight).argmin(dim=1)
        audio, projector, embedding_table = (
            encoder.codebook(nearest[12:14]),
            self.projector,
            self.decoder.embed_tokens.weight,
        )
        audio = projector.linear3(projector.linear2(projector.linear1(audio).relu()).relu())
        for embeddings in torch.cat([embedding_table[:1], audio]), embedding_table[: text_token_count + 1]:
            hidden = self.decoder(inputs_embeds=embeddings[None], cache=cache).last_hidden_state
            functional.linear(hidden, embedding_table).argmax(dim=-1)


class EagerSenseVoice:
    def __init__(self) -> None:
        width = SENSE_VOICE_SIZES["output_size"]

        def create_layer(input_size: int = width) -> nn.Module:
            attention = group_modules(
                linear_q_k_v=nn.Linear(input_size, 3 * width),
                linear_out=nn.Linear(width, width),
                fsmn_block=nn.Conv1d(width, width, 11, padding=5, groups=width, bias=False),
            )
            feed_forward = group_modules(w_1=nn.Linear(width, 2048), w_2=nn.Linear(2048, width))
            norms = {"norm1": nn.LayerNorm(input_size), "norm2": nn.LayerNorm(width)}
            module: nn.Module = group_modules(self_attn=attention, feed_forward=feed_forward, **norms)
            return module

        self.encoder = group_modules(
            encoders0=repeat_module(1, lambda: create_layer(560)),
            encoders=repeat_module(SENSE_VOICE_SIZES["num_blocks"] - 1, create_layer),
            after_norm=nn.LayerNorm(width),
            tp_encoders=repeat_module(SENSE_VOICE_SIZES["tp_blocks"], create_layer),
            tp_norm=nn.LayerNorm(width),
        )

    def encode(self, x: Tensor) -> Tensor:
        encoder = self.encoder
        for layers, norm in (
            ([*encoder.encoders0, *encoder.encoders], encoder.after_norm),
            (encoder.tp_encoders, encoder.tp_norm),
        ):
            for layer in layers:
                projections = layer.self_attn.linear_q_k_v(layer.norm1(x)).chunk(3, dim=2)
                heads = (
                    projection.unflatten(2, (SENSE_VOICE_SIZES["attention_heads"], -1)).transpose(1, 2)
                    for projection in projections
                )
                attention_output = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
                attention_output = (
                    layer.self_attn.linear_out(attention_output)
                    + projections[2]
                    + layer.self_attn.fsmn_block(projections[2].mT).mT
                )
                x = x + attention_output if x.shape == attention_output.shape else attention_output
                x = x + layer.feed_forward.w_2(layer.feed_forward.w_1(layer.norm2(x)).relu())
            x = norm(x)
        return x


class EagerMiniMind:
    def __init__(self) -> None:
        width = THINKER_SIZES["hidden_size"]

        def create_adapted_module(create_module: Callable[[int], nn.Module], output_size: int) -> nn.Module:
            adapters = repeat_module(
                8,
                lambda: nn.Sequential(create_module(256), nn.GELU(), nn.Linear(256, output_size, bias=False)),
            )
            module: nn.Module = group_modules(base=create_module(output_size), adapters=adapters)
            return module

        def create_mlp_layers(input_size: int = width) -> list[nn.Module]:
            return [nn.Linear(input_size, width), nn.GELU(), nn.Linear(width, width)]

        self.thinker = create_qwen3(THINKER_SIZES)
        self.talker = create_qwen3(THINKER_SIZES | {"num_hidden_layers": TALKER_LAYERS})
        self.talker.embed_tokens = create_adapted_module(
            lambda output_size: nn.Embedding(AUDIO_VOCABULARY, output_size), width
        )
        self.talker.lm_head = create_adapted_module(
            lambda output_size: nn.Linear(width, output_size, bias=False), AUDIO_VOCABULARY
        )
        self.talker.embed_proj = nn.Sequential(*create_mlp_layers(), nn.RMSNorm(width))
        self.talker.codec_proj = nn.Sequential(*create_mlp_layers(), nn.RMSNorm(width))
        self.talker.spk_proj = nn.Linear(192, width, bias=False)
        self.talker.text_scale, self.talker.audio_scale = (nn.Parameter(torch.ones(())) for _ in range(2))
        self.model = group_modules(
            model=self.thinker,
            talker=self.talker,
            audio_proj=group_modules(mlp=nn.Sequential(nn.LayerNorm(512), *create_mlp_layers(512))),
            vision_proj=group_modules(mlp=nn.Sequential(nn.LayerNorm(768), *create_mlp_layers(768))),
        )

    def run_step(
        self, embeddings: Tensor, codes: Tensor, caches: list[DynamicCache]
    ) -> tuple[Tensor, Tensor]:
        """Run the thinker and the talker once. Return the next token's embedding and the next codec codes."""
        talker, embedding_table = self.talker, self.thinker.embed_tokens.weight
        thinker_output = self.thinker(inputs_embeds=embeddings, cache=caches[0], output_hidden_states=True)
        pairs = zip(talker.embed_tokens.adapters, codes, strict=True)
        codec_embeddings = sum(
            talker.embed_tokens.base(codebook_codes) + adapter(codebook_codes)
            for adapter, codebook_codes in pairs
        ) / len(codes)
        x = talker.embed_proj(thinker_output.hidden_states[BRIDGE_LAYER + 1]) + talker.codec_proj(
            codec_embeddings
        )
        hidden = talker(inputs_embeds=x, cache=caches[1]).last_hidden_state
        base = talker.lm_head.base(hidden)
        next_codes = [(base + adapter(hidden))[0, -1, :2048].argmax() for adapter in talker.lm_head.adapters]
        token = functional.linear(thinker_output.last_hidden_state, embedding_table)[:, -1:].argmax(dim=-1)
        return embedding_table[token], torch.stack(next_codes)[:, None]
