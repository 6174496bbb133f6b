"""Streaming causal convolutions, whose recent inputs are one state array that the graph outputs and reads back.

Each convolution is one matrix multiplication of concatenated delayed inputs, which is fastest for few frames.
"""

from duplexrt_export.graph.builder import Value
from duplexrt_export.graph.ops import GraphOps, Linear


class StreamingConvState:
    def __init__(self, ops: GraphOps, batch_size: int = 1) -> None:
        self.state_size = 0  # The number of floats in the state of each batch element.
        self._ops, self._batch_size = ops, batch_size
        self._next_states: list[Value] = []

    def conv1d(self, x: Value, layer: Linear, *, is_lookahead: bool = False) -> Value:
        """Convolve with weights [outputs, inputs, taps]. With `is_lookahead`, use no state and return fewer rows."""
        return self.conv1d_channels_last(
            x, Linear(layer.name, layer.weight.transpose(0, 2, 1), layer.bias), is_lookahead=is_lookahead
        )

    def conv1d_channels_last(self, x: Value, layer: Linear, *, is_lookahead: bool = False) -> Value:
        """Like `conv1d`, with weights [outputs, taps, inputs]."""
        output_count, tap_count, input_count = layer.weight.shape
        if tap_count > 1:
            delays = (
                self._slice_delays(x, tap_count)
                if is_lookahead
                else self.get_delayed_inputs(x, tap_count, input_count)
            )
            x = self._ops.add_op("Concat", *delays, axis=2)
        return self._ops.linear(x, Linear(layer.name, layer.weight.reshape(output_count, -1), layer.bias))

    def get_delayed_inputs(self, x: Value, tap_count: int, width: int) -> list[Value]:
        """Return `x` at each delay, with the longest delay first."""
        ops, start = self._ops, self.state_size
        self.state_size += (tap_count - 1) * width
        past = ops.reshape(ops.slice_rows("carried", start, self.state_size), 0, -1, width)
        sequence = ops.add_op("Concat", past, x, axis=1)
        self._next_states.append(ops.reshape(ops.slice_rows(sequence, 1 - tap_count), 0, -1))
        return self._slice_delays(sequence, tap_count)

    def add_state_io(self) -> None:
        self._ops.add_input("carried", [self._batch_size, self.state_size])
        self._ops.add_output("carried_on", self._ops.add_op("Concat", *self._next_states, axis=1))

    def _slice_delays(self, sequence: Value, tap_count: int) -> list[Value]:
        slice_rows = self._ops.slice_rows
        return [
            *(slice_rows(sequence, tap, tap + 1 - tap_count) for tap in range(tap_count - 1)),
            slice_rows(sequence, tap_count - 1),
        ]
