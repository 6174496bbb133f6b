"""Exports SigLIP's vision encoder without its pooling head, and with SmolVLM's connector if there is one."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from duplexrt.bundles.manifest import write_spec
from duplexrt.errors import ExportError
from duplexrt.models import siglip as runtime
from duplexrt.models.decoder import TOKENIZER_FILE
from duplexrt.utils.arrays import Array
from duplexrt_export.architectures.transformer import TransformerLayers
from duplexrt_export.checkpoints.chat_template import read_message_separators
from duplexrt_export.checkpoints.reader import Checkpoint, CheckpointConfig
from duplexrt_export.exporters.encoder import get_encoder_weight_format, write_encoder
from duplexrt_export.graph.builder import Value
from duplexrt_export.graph.ops import GraphOps, Linear
from duplexrt_export.job import ExportJob, ExportResult
from duplexrt_export.validation import check_cosine_similarity

RENAMES = {".self_attn_layer_norm": ".layer_norm1", ".final_layer_norm": ".layer_norm2", ".fc": ".mlp.fc"}
# The defaults of transformers, for keys that most published configs omit.
DEFAULTS = {"num_attention_heads": 12, "layer_norm_eps": 1e-6}
STAGE_PATCH_LAYERS = 2048  # Patches times layers per graph. It bounds how long the Listener's models wait.
IMAGE_DELIMITER = "<fake_token_around_image>"


class SiglipGraph:
    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._weights = checkpoint.create_view(RENAMES | {"tower.": prefix})
        self._config = DEFAULTS | checkpoint.config.get("vision_config", checkpoint.config)
        self._patches = self._weights.read_linear("tower.embeddings.patch_embedding")
        self.position_embeddings = self._weights["tower.embeddings.position_embedding.weight"]
        self.side_patches = round(len(self.position_embeddings) ** 0.5)
        self.width, _, self.patch_pixels, _ = self._patches.weight.shape
        self.patch_floats = self._patches.weight[0].size
        self.layer_count = self._weights.count_layers("tower.encoder.layers.{}.fc1.weight")

    def embed_patches(self, ops: GraphOps, patches: Value) -> Value:
        layer = self._patches
        return ops.linear(patches, Linear(layer.name, layer.weight.reshape(self.width, -1), layer.bias))

    def build_layers(self, ops: GraphOps, x: Value, indexes: Iterable[int]) -> Value:
        """Build the layers `indexes`. The last layer of the model includes the final norm."""
        layers = TransformerLayers(ops, self._weights, self._config["layer_norm_eps"], ops.tanh_gelu)
        head_size = self.width // self._config["num_attention_heads"]
        for index in indexes:
            x = layers.encoder_layer(x, f"tower.encoder.layers.{index}", self.width, head_size)
            if index == self.layer_count - 1:
                x = layers.layer_norm(x, "tower.post_layernorm")
        return x


def export_vision_encoder(job: ExportJob) -> ExportResult:
    config = CheckpointConfig(job.source_path / "config.json")
    has_connector = config["model_type"] == "idefics3"
    if not has_connector and not config["model_type"].startswith("siglip"):
        raise ExportError(f"{config.path} describes a {config['model_type']} model, not SigLIP or SmolVLM")
    weights = Checkpoint(job.source_path)
    tower = SiglipGraph(weights, "model.vision_model." if has_connector else "vision_model.")
    patch_count = len(tower.position_embeddings)
    layers_per_stage = max(STAGE_PATCH_LAYERS // patch_count, 1)
    stages = [
        range(tower.layer_count)[start : start + layers_per_stage]
        for start in range(0, tower.layer_count, layers_per_stage)
    ]
    preprocessing = _read_preprocessing(CheckpointConfig(job.source_path / "preprocessor_config.json"), tower)
    spec = runtime.SiglipSpec(
        preprocessing,
        tower.side_patches,
        len(stages),
        *_encode_image_delimiters(job) if has_connector else (),
    )
    write_spec(job.output_directory, spec)

    def build_stage(stage: range, ops: GraphOps) -> Value:
        x = ops.add_input("rows", [1, patch_count, tower.width if stage.start else tower.patch_floats])
        if stage.start == 0:
            x = ops.add(tower.embed_patches(ops, x), tower.position_embeddings)
        x = tower.build_layers(ops, x, stage)
        return _build_connector(ops, x, weights, tower) if has_connector and stage == stages[-1] else x

    expected = runtime.extract_patches(preprocessing, make_test_image(), (tower.side_patches,) * 2)
    for index, stage in enumerate(job.progress.track(stages, description="Exporting the vision encoder")):
        inputs = [{"rows": expected[None]}]
        expected, _ = write_encoder(
            job, runtime.get_stage_filename(index), partial(build_stage, stage), inputs
        )
    weights.require_all_read("vision_model.head.", "text_model.", "logit_", "lm_head.")
    actual = runtime.Siglip(job.engine, job.output_directory).encode(make_test_image())
    checks = {"cosine_similarity": check_cosine_similarity("vision encoder", expected, actual)}
    return ExportResult(job.target.get_stored_format(get_encoder_weight_format(job)), checks)


def _read_preprocessing(config: CheckpointConfig, tower: SiglipGraph) -> runtime.ImagePreprocessing:
    return runtime.ImagePreprocessing(
        tower.patch_pixels, config["resample"], config["image_mean"], config["image_std"]
    )


def make_test_image() -> Array:
    return np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)


def _build_connector(ops: GraphOps, x: Value, weights: Checkpoint, tower: SiglipGraph) -> Value:
    """Project each square group of patches to one LLM embedding."""
    factor = weights.config["scale_factor"]
    side = tower.side_patches // factor
    patch_groups = ops.reshape(x, side, factor, side, -1)
    embeddings = ops.reshape(ops.add_op("Transpose", patch_groups, perm=[0, 2, 1, 3]), 1, side**2, -1)
    return ops.linear(embeddings, weights.read_linear("model.connector.modality_projection.proj"))


def _encode_image_delimiters(job: ExportJob) -> tuple[list[int], list[int]]:
    """Return the tokens before an image that starts a conversation, and those between it and the question."""
    tokenizer = Tokenizer.from_file(str(job.source_path / TOKENIZER_FILE))
    tokenizer.post_processor = None
    turn_prefix = tokenizer.decode(
        read_message_separators(job.source_path, tokenizer, ["user"])[0], skip_special_tokens=False
    )
    prefix, suffix = f"{turn_prefix.rstrip()}{IMAGE_DELIMITER}<global-img>", IMAGE_DELIMITER
    return tokenizer.encode(prefix).ids, tokenizer.encode(suffix).ids
