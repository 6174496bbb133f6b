"""Weight quantization, where weight = (code - zero point) * scale."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duplexrt.utils.arrays import Floats

Codes = NDArray[np.int8]

# Shrinks the Hessian toward its diagonal, because a few thousand tokens give noisy correlations.
DAMPING = 0.1
SCALE_FACTORS = (0.94, 1.0, 1.06, 1.12)
ZERO_SHIFTS = (-0.3, -0.1, 0.1, 0.3)
BATCH_COLUMNS = 64
EPSILON = np.float32(1e-12)


class QuantizedWeights(NamedTuple):
    codes: Codes  # [outputs, inputs]
    scales: Floats  # [outputs, blocks]
    zero_points: Floats  # [outputs, blocks]


def quantize_rows(weight: Floats, max_code: int) -> tuple[Codes, Floats]:
    """Quantize with one symmetric scale per output."""
    scales = np.maximum(np.abs(weight).max(axis=1) / np.float32(max_code), EPSILON)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def quantize_blocks(
    weight: Floats, bits: int, block_size: int, hessian: Floats | None, *, integer_zero_points: bool
) -> QuantizedWeights:
    """Quantize with one grid per `block_size` inputs. A `hessian` enables GPTQ error compensation."""
    half_range = 2 ** (bits - 1)
    columns = np.ascontiguousarray(weight.T)
    blocks = columns.reshape(-1, block_size, len(weight))
    importance = np.ones(len(columns), np.float32) if hessian is None else np.diag(hessian)
    pairs = zip(blocks, importance.reshape(-1, block_size), strict=True)
    scales, zero_points = np.stack(
        [_find_best_grid(*pair, half_range, integer_zero_points) for pair in pairs], axis=1
    )
    if hessian is None:
        codes = _round_to_grid(blocks, scales[:, None], zero_points[:, None], half_range).reshape(
            columns.shape
        )
    else:
        codes = _round_with_feedback(columns, scales, zero_points, hessian, half_range)
    return QuantizedWeights(codes.astype(np.int8).T.copy(), scales.T.copy(), zero_points.T.copy())


def _round_to_grid(values: Floats, scale: Floats, zero_point: Floats, half_range: int) -> Floats:
    codes: Floats = values / scale
    codes += zero_point
    np.rint(codes, out=codes)
    np.minimum(codes, half_range - 1, out=codes)
    np.maximum(codes, -half_range, out=codes)
    return codes


def _find_best_grid(block: Floats, importance: Floats, half_range: int, integer_zero_points: bool) -> Floats:
    """Return the scale and zero point with the lowest weighted error for each output, as [2, outputs]."""
    grids = np.array(list(_generate_grids(block, half_range, integer_zero_points)))
    errors = [
        importance
        @ ((_round_to_grid(block, scale, zero_point, half_range) - zero_point) * scale - block) ** 2
        for scale, zero_point in grids
    ]
    best_grid: Floats = np.take_along_axis(grids, np.argmin(errors, axis=0)[None, None], axis=0)[0]
    return best_grid


def _generate_grids(
    block: Floats, half_range: int, integer_zero_points: bool
) -> Iterator[tuple[Floats, Floats]]:
    highest, lowest = np.maximum(block.max(axis=0), 0), np.minimum(block.min(axis=0), -EPSILON)
    # There is one more negative code than positive ones, so the scale's sign maps the peak to that side.
    signed_peak = np.where(highest > -lowest, highest, lowest)
    midpoint = (highest + lowest) / 2
    for factor in SCALE_FACTORS:
        scale = (highest - lowest) / np.float32((2 * half_range - 1) * factor)
        if integer_zero_points:
            yield signed_peak / np.float32(-half_range * factor), np.zeros_like(signed_peak)
            yield scale, _round_to_grid(-midpoint, scale, np.full_like(signed_peak, -0.5), half_range)
        else:
            yield from ((scale, -midpoint / scale - np.float32(0.5 + shift)) for shift in ZERO_SHIFTS)


def _round_with_feedback(
    columns: Floats, scales: Floats, zero_points: Floats, hessian: Floats, half_range: int
) -> Floats:
    """Run GPTQ in its LDL form: round the highest-energy inputs first, and let later ones absorb the error."""
    block_size = len(columns) // len(scales)
    diagonal = np.diag(hessian)
    order = np.argsort(-diagonal)
    damped = hessian + np.diag(DAMPING * (diagonal + np.median(diagonal)) + EPSILON)
    factor = np.linalg.cholesky(damped[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    feedback = np.ascontiguousarray((factor / np.diag(factor)).T)  # [later input, earlier input]
    codes, errors = np.empty_like(columns), np.empty_like(columns)
    for start in range(0, len(order), BATCH_COLUMNS):
        batch = order[start : start + BATCH_COLUMNS]
        compensated = columns[batch] + feedback[start : start + len(batch), :start] @ errors[:start]
        for rank, column in enumerate(batch, start):
            scale, zero_point = scales[column // block_size], zero_points[column // block_size]
            target = compensated[rank - start] + feedback[rank, start:rank] @ errors[start:rank]
            codes[column] = _round_to_grid(target, scale, zero_point, half_range)
            errors[rank] = columns[column] - (codes[column] - zero_point) * scale
    return codes
