"""Exports Gander's thinker, which is Qwen3, with its audio and vision encoders."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from duplexrt.bundles.manifest import write_spec
from duplexrt.engines.protocols import DecoderSpec
from duplexrt.errors import ExportError
from duplexrt.models.decoder import MAX_STEP_TOKENS
from duplexrt.models.gander import encoders, thinker
from duplexrt.models.siglip import ImagePreprocessing
from duplexrt_export.architectures.llama import LlamaGraph
from duplexrt_export.architectures.transformer import TransformerLayers
from duplexrt_export.architectures.whisper import convolve_mel
from duplexrt_export.checkpoints.chat_template import export_tokenizer
from duplexrt_export.checkpoints.reader import Checkpoint, CheckpointConfig, save_embeddings
from duplexrt_export.exporters.encoder import write_encoder
from duplexrt_export.exporters.llm import load_calibration_passages, validate_decoder, write_decoder
from duplexrt_export.exporters.siglip import SiglipGraph, make_test_image
from duplexrt_export.graph.builder import DynamicAxis, Value, make_int64_array
from duplexrt_export.graph.ops import AttentionHeads, GraphOps, Linear
from duplexrt_export.job import ExportJob, ExportResult
from duplexrt_export.validation import check_cosine_similarity, synthesize_test_audio

THINKER_CAPACITY_AXIS = DynamicAxis("capacity", 16, thinker.MAX_POSITIONS // 2, thinker.MAX_POSITIONS)
PATCH_AXIS = DynamicAxis("patches", 256, 1024, 1280)
RESAMPLER_HEAD_SIZE = 128
VALIDATION_PASSAGES = 2
TASK_TOOLS = ["task_start", "task_send", "task_resolve"]


def export_thinker(job: ExportJob) -> ExportResult:
    config = CheckpointConfig((source := job.source_path / "thinker") / "config.json")
    if config["model_type"] != "minicpmo":
        raise ExportError(f"{config.path} describes a {config['model_type']} model, not Gander")
    weights = Checkpoint(source, config)
    qwen_config = CheckpointConfig(config.path, config | {"model_type": "qwen3"})
    model = LlamaGraph(
        weights.create_view({"model.": "llm.model.", "lm_head": "llm.lm_head"}, qwen_config),
        THINKER_CAPACITY_AXIS.max_size,
    )
    tokenizer = export_tokenizer(source, job.output_directory)
    control_tokens = {added.content: token for token, added in tokenizer.get_added_tokens_decoder().items()}
    if missing := [name for name in thinker.CONTROL_NAMES.values() if name not in control_tokens]:
        raise ExportError(f"the tokenizer in {source} lacks the token {missing[0]}")
    audio_spec, audio_similarity = _export_audio_encoder(job, weights)
    vision_spec, vision_similarity = _export_vision_encoder(
        job, weights, CheckpointConfig(source / "preprocessor_config.json")
    )
    write_spec(
        job.output_directory,
        thinker.ThinkerSpec(model.spec, control_tokens, *read_prompt(job.sources), audio_spec, vision_spec),
    )

    save_embeddings(job.output_directory, model.read_embeddings())
    # The model's input is mostly audio, so text would give misleading Hessians. None are used.
    validation_passages = [
        tokenizer.encode(passage).ids[:MAX_STEP_TOKENS]
        for passage in load_calibration_passages()[:VALIDATION_PASSAGES]
    ]
    float_logits = write_decoder(job, model, [], validation_passages, THINKER_CAPACITY_AXIS, with_hidden=True)
    weights.require_all_read("tts.")
    result = validate_decoder(job, "thinker", model, float_logits, validation_passages)
    return ExportResult(
        result.weight_format,
        result.checks | {"hearing_similarity": audio_similarity, "sight_similarity": vision_similarity},
    )


def read_prompt(sources: Mapping[str, str]) -> tuple[str, str]:
    """Return the system prompt and the task tools that the model was trained with."""
    texts = []
    for key in "system_prompt", "task_tools":
        if not sources.get(key):
            raise ExportError(
                f"Gander needs the text that it was trained with; set `models.{key}` in a --config"
            )
        try:
            texts.append(Path(sources[key]).read_text("utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise ExportError(f"cannot read `models.{key}` as UTF-8 text: {error}") from error
    try:
        tools = msgspec.json.decode(texts[1], type=list[dict[str, object]])
    except msgspec.DecodeError as error:
        raise ExportError(f"{sources['task_tools']} is not a JSON array of tools: {error}") from error
    if [tool.get("name") for tool in tools] != TASK_TOOLS:
        raise ExportError(f"{sources['task_tools']} must contain {', '.join(TASK_TOOLS)}, in that order")
    return texts[0], thinker.encode_compact_json(tools)


def _export_audio_encoder(job: ExportJob, checkpoint: Checkpoint) -> tuple[encoders.AudioEncoderSpec, float]:
    config = checkpoint.config.get_section("audio_config")
    weights = checkpoint.create_view({"model.encoder.": "apm."})
    width, head_count = config["d_model"], config["encoder_attention_heads"]
    heads = AttentionHeads(head_count, head_count, width // head_count, is_causal=False)
    max_positions = config["max_source_positions"]
    cache = DecoderSpec(
        config["encoder_layers"], head_count, heads.size, max_positions, [0.0] * (heads.size // 2)
    )
    spec = encoders.AudioEncoderSpec(cache, config["num_mel_bins"])

    def build_graph(ops: GraphOps) -> Value:
        layers = TransformerLayers(ops, weights)
        x = convolve_mel(layers, ops.add_input("mel", [1, spec.mel_bins, encoders.UNIT_FRAMES]), 1, [0, 0])
        x = ops.add_op("Mul", x, ops.add_input("begun", [encoders.UNIT_FRAMES - 2]))
        x = ops.transpose_channels(convolve_mel(layers, x, 2, [0, 0]))
        positions = ops.add_input("positions", [1, encoders.UNIT_POSITIONS], np.int64)
        x = ops.add(x, ops.add_op("Gather", weights["model.encoder.embed_positions.weight"], positions))
        for index in range(cache.layers):
            name = f"model.encoder.layers.{index}"
            query, key, value = layers.project_qkv(x, name, width)
            attention_output = ops.cached_attention(query, key, value, positions, index, heads)
            x = layers.add_attention_output(x, attention_output, f"{name}.self_attn")
            x = layers.add_feed_forward(x, name)
        x = ops.name_value("hidden", layers.layer_norm(x, "model.encoder.layer_norm"))
        x = ops.relu(layers.linear(x, "audio_projection_layer.linear1"))
        # The second layer is linear, so it can run after the pooling, on a fifth of the rows.
        group_size = checkpoint.config["audio_pool_step"]
        groups = ops.reshape(x, 1, encoders.UNIT_POSITIONS // group_size, group_size, -1)
        pooled = ops.add_op("ReduceMean", groups, make_int64_array(2), keepdims=0)
        return layers.linear(pooled, "audio_projection_layer.linear2")

    features = encoders.UnitFeatureExtractor(spec.mel_bins).extract_features(
        synthesize_test_audio(job)[: encoders.UNIT_SAMPLES]
    )
    sample = features | {"positions": np.arange(encoders.UNIT_POSITIONS)[None]}
    embeddings = write_encoder(
        job,
        encoders.AUDIO_ENCODER_FILE,
        build_graph,
        [sample],
        lambda graph: graph.bind_cache(cache, encoders.UNIT_POSITIONS),
    )
    return spec, check_cosine_similarity("audio encoder", *embeddings)


def _export_vision_encoder(
    job: ExportJob, weights: Checkpoint, image_config: CheckpointConfig
) -> tuple[encoders.VisionEncoderSpec, float]:
    tower = SiglipGraph(weights, "vpm.")
    preprocessing = ImagePreprocessing(
        tower.patch_pixels, Image.Resampling.BICUBIC, image_config["norm_mean"], image_config["norm_std"]
    )
    spec = encoders.VisionEncoderSpec(preprocessing, image_config["scale_resolution"], tower.side_patches)

    def build_graph(ops: GraphOps) -> Value:
        x = tower.embed_patches(ops, ops.add_input("patches", [1, PATCH_AXIS, tower.patch_floats]))
        x = ops.add(
            x,
            ops.add_op(
                "Gather", tower.position_embeddings, ops.add_input("places", [1, PATCH_AXIS], np.int64)
            ),
        )
        x = ops.name_value("hidden", tower.build_layers(ops, x, range(tower.layer_count)))
        return _build_resampler(TransformerLayers(ops, weights, 1e-6), x, tower.side_patches)

    embeddings = write_encoder(
        job, encoders.VISION_ENCODER_FILE, build_graph, [encoders.build_image_inputs(spec, make_test_image())]
    )
    return spec, check_cosine_similarity("vision encoder", *embeddings)


def _build_resampler(layers: TransformerLayers, x: Value, side_patches: int) -> Value:
    """Attend from fixed queries to the patches, whose keys include their column and row embeddings."""
    ops, weights = layers.ops, layers.weights
    queries = weights["resampler.query"]
    quarter = queries.shape[1] // 4
    angles = np.outer(np.arange(side_patches), 1e4 ** (-np.arange(quarter) / quarter))
    sinusoids = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
    position_embeddings = ops.add_op(
        "Gather", sinusoids, ops.add_input("columns_and_rows", [1, PATCH_AXIS, 2], np.int64)
    )
    values = layers.layer_norm(layers.linear(x, "resampler.kv_proj"), "resampler.ln_kv")
    keys = ops.add(values, ops.reshape(position_embeddings, 0, 0, -1))
    inputs = layers.layer_norm(ops.add_constant(queries[None]), "resampler.ln_q"), keys, values
    packed = (np.split(weights[f"resampler.attn.in_proj_{name}"], 3) for name in ("weight", "bias"))
    query, *key_and_value = (
        ops.linear(embeddings, Linear(f"resampler.{name}", weight, bias))
        for name, embeddings, weight, bias in zip("qkv", inputs, *packed, strict=True)
    )
    keys, values = (ops.split_heads(projection, RESAMPLER_HEAD_SIZE) for projection in key_and_value)
    x = layers.linear(
        ops.attention(query, keys, values, AttentionHeads.from_width(queries.shape[1], RESAMPLER_HEAD_SIZE)),
        "resampler.attn.out_proj",
    )
    return ops.linear(
        layers.layer_norm(x, "resampler.ln_post"), Linear("resampler.proj", weights["resampler.proj"].T)
    )
