"""BERT as a sentence encoder, which maps token embeddings to the mean of the last hidden states."""

from duplexrt.errors import ExportError
from duplexrt.models.sentence_encoder import MAX_TOKENS
from duplexrt.utils.arrays import Floats
from duplexrt_export.checkpoints.reader import Checkpoint
from duplexrt_export.graph.builder import DynamicAxis, Value, make_int64_array
from duplexrt_export.graph.ops import AttentionHeads, GraphOps, Linear


class BertGraph:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        if config["model_type"] != "bert" or config["hidden_act"] != "gelu":
            raise ExportError(f"{config.path} describes a {config['model_type']} model, not a BERT encoder")
        self._weights = checkpoint
        self._width: int = config["hidden_size"]
        self._head_size = self._width // config["num_attention_heads"]

    def read_embeddings(self) -> Floats:
        return self._weights["embeddings.word_embeddings.weight"]

    def build_encoder(self, ops: GraphOps) -> None:
        weights = self._weights
        x = ops.add_input("embeddings", [1, DynamicAxis("tokens", 1, 16, MAX_TOKENS), self._width])
        position_embeddings = weights["embeddings.position_embeddings.weight"]
        position_embeddings += weights["embeddings.token_type_embeddings.weight"][0]
        x = self._add_layer_norm(ops, x, ops.slice_position_table(position_embeddings, x), "embeddings")
        for index in range(weights.config["num_hidden_layers"]):
            name = f"encoder.layer.{index}"
            qkv_layers = (
                weights.read_linear(f"{name}.attention.self.{suffix}") for suffix in ("query", "key", "value")
            )
            query, *key_and_value = ops.split(
                ops.linear(x, Linear.concatenate_outputs(*qkv_layers)), *[self._width] * 3
            )
            keys, values = (ops.split_heads(projection, self._head_size) for projection in key_and_value)
            attention_output = ops.attention(
                query, keys, values, AttentionHeads.from_width(self._width, self._head_size)
            )
            x = self._project_output(ops, x, attention_output, f"{name}.attention.output")
            hidden = ops.gelu(ops.linear(x, weights.read_linear(f"{name}.intermediate.dense")))
            x = self._project_output(ops, x, hidden, f"{name}.output")
        ops.add_output("sentence", ops.add_op("ReduceMean", x, make_int64_array(0, 1), keepdims=0))

    def _project_output(self, ops: GraphOps, x: Value, hidden: Value, name: str) -> Value:
        return self._add_layer_norm(
            ops, x, ops.linear(hidden, self._weights.read_linear(f"{name}.dense")), name
        )

    def _add_layer_norm(self, ops: GraphOps, x: Value, addend: Value, name: str) -> Value:
        gain, bias = (self._weights[f"{name}.LayerNorm.{suffix}"] for suffix in ("weight", "bias"))
        return ops.layer_norm(ops.add(x, addend), gain, bias, self._weights.config["layer_norm_eps"])
