"""SigLIP encodes an image as one embedding for each patch, or with SmolVLM's connector for each block of them."""

from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from duplexrt.bundles.manifest import read_spec
from duplexrt.engines.protocols import Engine
from duplexrt.utils.arrays import Array, Floats
from duplexrt.utils.steps import Steps, run_to_completion


class ImagePreprocessing(msgspec.Struct, frozen=True):
    patch_pixels: int
    resample: int  # A Pillow resampling filter.
    means: list[float]
    deviations: list[float]


class SiglipSpec(msgspec.Struct, frozen=True):
    scaling: ImagePreprocessing
    side_patches: int
    stage_count: int
    # Only with a connector: the LLM tokens that delimit the image embeddings.
    prefix_tokens: list[int] = msgspec.field(default_factory=list, name="before")
    suffix_tokens: list[int] = msgspec.field(default_factory=list, name="after")


class Siglip:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        self.spec = read_spec(model_directory, SiglipSpec)
        self.stages = [
            engine.load(model_directory / get_stage_filename(index)) for index in range(self.spec.stage_count)
        ]

    def encode_steps(self, image: Array) -> Steps[Floats]:
        """Encode `image`, which is uint8 RGB of shape [height, width, 3], in one step for each stage."""
        hidden_states = extract_patches(self.spec.scaling, image, (self.spec.side_patches,) * 2)
        for stage in self.stages:
            yield
            hidden_states = stage.run({"rows": hidden_states[None]})[0][0]
        return hidden_states

    def encode(self, image: Array) -> Floats:
        return run_to_completion(self.encode_steps(image))


def get_stage_filename(index: int) -> str:
    return f"stage_{index}.onnx"


def extract_patches(preprocessing: ImagePreprocessing, image: Array, grid_shape: tuple[int, ...]) -> Floats:
    """Resize `image` to `grid_shape` patches, and return them normalized and flattened in row-major order."""
    (row_count, column_count), size = grid_shape, preprocessing.patch_pixels
    resized = Image.fromarray(image).resize((column_count * size, row_count * size), preprocessing.resample)
    patches = np.asarray(resized).reshape(row_count, size, column_count, size, 3).transpose(0, 2, 4, 1, 3)
    patches = patches.reshape(row_count * column_count, 3, -1)
    means, deviations = np.array([preprocessing.means, preprocessing.deviations], np.float32)[..., None]
    normalized: Floats = (patches / np.float32(255) - means) / deviations
    return normalized.reshape(len(patches), -1)
