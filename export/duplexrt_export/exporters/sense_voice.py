"""Exports SenseVoice-Small as MiniMind-O's audio encoder, or with its CTC head as an ASR model."""

import re
from pathlib import Path

import numpy as np

from duplexrt.bundles.manifest import write_spec
from duplexrt.errors import ExportError
from duplexrt.models import sense_voice as runtime
from duplexrt_export.architectures.transformer import TransformerLayers
from duplexrt_export.checkpoints.reader import Checkpoint, CheckpointConfig
from duplexrt_export.exporters.encoder import get_encoder_weight_format, write_encoder
from duplexrt_export.graph.builder import DynamicAxis, Value
from duplexrt_export.graph.ops import AttentionHeads, GraphOps
from duplexrt_export.job import ExportJob, ExportResult, import_extra, wrap_export_error
from duplexrt_export.validation import check_argmax_agreement, check_cosine_similarity, synthesize_test_audio

NORMALIZATION_FILE = "am.mvn"
FRAME_AXIS = DynamicAxis("rows", 1, 50, 512)  # A frame is 60 ms.
# Rows of the query embedding table. A query selects the language, event, emotion and text normalization.
LANGUAGE_QUERIES = {"zh": 3, "en": 4, "yue": 7, "ja": 11, "ko": 12}
OTHER_QUERIES = [1, 2, 14]
RENAMES = {".final_layer_norm": ".norm2", ".fc": ".feed_forward.w_"}


class SenseVoiceGraph:
    def __init__(self, directory: Path) -> None:
        config = CheckpointConfig(directory / "config.yaml")
        self.weights = Checkpoint(directory / "model.pt", config.get_section("encoder_conf")).create_view(
            RENAMES
        )
        self.width: int = self.weights.config["output_size"]
        frontend_config = config.get_section("frontend_conf")
        shift, scale = _read_normalization(directory / NORMALIZATION_FILE)
        self.spec = runtime.SenseVoiceSpec(
            frontend_config["n_mels"], frontend_config["lfr_m"], frontend_config["lfr_n"], shift, scale
        )

    def build_encoder(self, ops: GraphOps) -> Value:
        config, layers = self.weights.config, TransformerLayers(ops, self.weights, activation=ops.relu)
        feature_size = len(self.spec.shift)
        x = ops.add_input("features", [1, FRAME_AXIS, feature_size])
        angles = np.outer(np.arange(1, FRAME_AXIS.max_size + 1), np.logspace(0, -4, feature_size // 2))
        positions = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
        x = ops.add_op("Mul", x, np.array(self.width**0.5, np.float32))
        x = self._build_layer(
            layers, ops.add(x, ops.slice_position_table(positions, x)), "encoder.encoders0.0", False
        )
        for group, layer_count, norm_name in (
            ("encoders", config["num_blocks"] - 1, "after_norm"),
            ("tp_encoders", config["tp_blocks"], "tp_norm"),
        ):
            for index in range(layer_count):
                x = self._build_layer(layers, x, f"encoder.{group}.{index}", True)
            x = layers.layer_norm(x, f"encoder.{norm_name}")
        return x

    def _build_layer(self, layers: TransformerLayers, x: Value, name: str, has_residual: bool) -> Value:
        ops, config = layers.ops, self.weights.config
        head_size = self.width // config["attention_heads"]
        projected = layers.linear(layers.layer_norm(x, f"{name}.norm1"), f"{name}.self_attn.linear_q_k_v")
        query, key, value = ops.split(projected, *[self.width] * 3)
        keys, values = (ops.split_heads(projection, head_size) for projection in (key, value))
        attention_output = layers.linear(
            ops.attention(query, keys, values, AttentionHeads.from_width(self.width, head_size)),
            f"{name}.self_attn.linear_out",
        )
        taps = self.weights[f"{name}.self_attn.fsmn_block.weight"]
        shift = config.get("sanm_shfit", 0)  # The release misspells this key.
        left_padding = (taps.shape[2] - 1) // 2 + shift
        taps[:, 0, left_padding] += 1  # This adds the skip connection of the FSMN block.
        pads = [left_padding, taps.shape[2] - 1 - left_padding]
        memory = ops.add_op("Conv", ops.transpose_channels(value), taps, group=self.width, pads=pads)
        attention_output = ops.add(attention_output, ops.transpose_channels(memory))
        x = ops.add(x, attention_output) if has_residual else attention_output
        return layers.add_feed_forward(x, name)


def export_audio_encoder(job: ExportJob) -> ExportResult:
    model = SenseVoiceGraph(job.source_path)
    write_spec(job.output_directory, model.spec)
    features = runtime.extract_features(model.spec, synthesize_test_audio(job))
    embeddings = write_encoder(job, runtime.GRAPH_FILE, model.build_encoder, [{"features": features[None]}])
    model.weights.require_all_read("ctc.", "embed.weight")
    checks = {"cosine_similarity": check_cosine_similarity("audio encoder", *embeddings)}
    return ExportResult(job.target.get_stored_format(get_encoder_weight_format(job)), checks)


def export_sense_voice_asr(job: ExportJob) -> ExportResult:
    model = SenseVoiceGraph(job.source_path)
    table = model.weights["embed.weight"]
    queries = {name: table[[row, *OTHER_QUERIES]] for name, row in LANGUAGE_QUERIES.items()}
    model.spec.queries = {name: rows.tolist() for name, rows in queries.items()}
    model.spec.pieces = _read_token_texts(job.source_path, len(model.weights["ctc.ctc_lo.bias"]))
    write_spec(job.output_directory, model.spec)

    def build_graph(ops: GraphOps) -> Value:
        speech_states = ops.slice_rows(model.build_encoder(ops), 1 + len(OTHER_QUERIES))
        return ops.linear(speech_states, model.weights.read_linear("ctc.ctc_lo"))

    features = np.vstack([queries["en"], runtime.extract_features(model.spec, synthesize_test_audio(job))])
    logits = write_encoder(job, runtime.GRAPH_FILE, build_graph, [{"features": features[None]}])
    model.weights.require_all_read()
    return ExportResult(
        job.target.get_stored_format(get_encoder_weight_format(job)), check_argmax_agreement("token", *logits)
    )


def _read_normalization(path: Path) -> list[list[float]]:
    """Read the feature shift and scale from a file in Kaldi's text format."""
    vectors = re.findall(
        r"<LearnRateCoef>[^[]*\[([^]]*)\]", path.read_text(encoding="utf-8", errors="replace")
    )
    if len(vectors) != 2:
        raise ExportError(f"{path} does not contain a shift and a scale")
    return [list(map(float, vector.split())) for vector in vectors]


def _read_token_texts(directory: Path, vocabulary_size: int) -> list[str]:
    """Return the text of each token, which is empty for blanks and tags."""
    if not (path := next(directory.glob("*.bpe.model"), None)):
        raise ExportError(f"{directory} lacks its SentencePiece model, *.bpe.model")
    sentencepiece = import_extra("sentencepiece", path)
    with wrap_export_error(f"cannot read {path}"):
        tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(path))
    pieces = tokenizer.id_to_piece(list(range(len(tokenizer))))
    texts = ["" if re.fullmatch("<.+>", piece) else piece.replace("▁", " ") for piece in pieces]
    return texts + [""] * (vocabulary_size - len(texts))
