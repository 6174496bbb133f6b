"""A pre-norm transformer layer with Whisper's tensor names. Other models use it through a renaming view."""

from collections.abc import Callable
from dataclasses import dataclass

from duplexrt_export.checkpoints.reader import Checkpoint
from duplexrt_export.graph.builder import Value
from duplexrt_export.graph.ops import AttentionHeads, GraphOps, Linear


@dataclass(frozen=True)
class TransformerLayers:
    ops: GraphOps
    weights: Checkpoint
    epsilon: float = 1e-5
    activation: Callable[[Value], Value] | None = None  # The default is exact GELU.

    def linear(self, x: Value, name: str, *sublayers: str) -> Value:
        """Apply the layer `name`, or the concatenation of its `sublayers`."""
        names = [f"{name}.{sublayer}" for sublayer in sublayers] or [name]
        return self.ops.linear(x, Linear.concatenate_outputs(*map(self.weights.read_linear, names)))

    def layer_norm(self, x: Value, name: str) -> Value:
        gain, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.ops.layer_norm(x, gain, bias, self.epsilon)

    def project_qkv(self, x: Value, name: str, width: int) -> list[Value]:
        normalized = self.layer_norm(x, f"{name}.self_attn_layer_norm")
        projected = self.linear(normalized, f"{name}.self_attn", "q_proj", "k_proj", "v_proj")
        return self.ops.split(projected, *[width] * 3)

    def add_attention_output(self, x: Value, attention_output: Value, name: str) -> Value:
        return self.ops.linear_with_residual(
            attention_output, self.weights.read_linear(f"{name}.out_proj"), x
        )

    def feed_forward(self, x: Value, name: str) -> Value:
        """Return the feed-forward branch, without the residual."""
        return self.linear(self._activate_hidden(x, name), f"{name}.fc2")

    def add_feed_forward(self, x: Value, name: str) -> Value:
        hidden = self._activate_hidden(x, name)
        return self.ops.linear_with_residual(hidden, self.weights.read_linear(f"{name}.fc2"), x)

    def encoder_layer(
        self,
        x: Value,
        name: str,
        width: int,
        head_size: int,
        bias: Value = "",
        extend_kv: Callable[[Value], Value] = str,
    ) -> Value:
        """Build the encoder layer `name`.

        `extend_kv` receives the split keys and then the split values, and returns the ones to attend to.
        """
        ops = self.ops
        query, *key_and_value = self.project_qkv(x, name, width)
        keys, values = (extend_kv(ops.split_heads(projection, head_size)) for projection in key_and_value)
        x = self.add_attention_output(
            x,
            ops.attention(query, keys, values, AttentionHeads.from_width(width, head_size), bias),
            f"{name}.self_attn",
        )
        return self.add_feed_forward(x, name)

    def _activate_hidden(self, x: Value, name: str) -> Value:
        hidden = self.linear(self.layer_norm(x, f"{name}.final_layer_norm"), f"{name}.fc1")
        return (self.activation or self.ops.gelu)(hidden)
