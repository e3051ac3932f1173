"""The families of vision models that get a projector file, and how llama.cpp shows each a picture.

llama.cpp prepares pictures with code of its own for each family. It reads a few settings from the
projector file, takes a few as options, and has the rest built in. A `Family` passes on what can be
passed on, and says what differs all the same.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image

# llama.cpp's own limit for Qwen. Its memory grows with the square of a picture's tokens.
_MOST_TOKENS = 4096
_DEFAULT_BATCH = 512
_CAUSAL_GEMMA4_WIDTHS = (1536, 2560)  # Those of E2B and E4B.
_BORDERS = "in some builds pads a picture with black to fit its grid, where the processor stretches"


@dataclass(frozen=True)
class Family(ABC):
    """How the pictures of one family of models are prepared.

    Attributes:
        config: The model's config object.
        images: The model's image processor.
        tokenizer: The model's tokenizer.
        resizing: How llama.cpp resizes otherwise than the processor, after "llama.cpp".
        needs_newer_build: Whether older builds would load the projector file, and misread pictures.
    """

    config: Any
    images: Any
    tokenizer: Any
    resizing: ClassVar[str] = _BORDERS
    needs_newer_build: ClassVar[bool] = False

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        """Returns why a model with this config gets no projector file all the same, or None."""
        return None

    @property
    def hears(self) -> bool:
        """Whether the projector file holds an audio tower too."""
        return False

    def converter_settings(self) -> dict[str, Any]:
        """Returns the image processor's settings, as llama.cpp's converter must see them.

        llama.cpp always divides by 255 and normalises. So a processor that does otherwise is
        expressed by another mean and deviation.
        """
        images = self.images
        scale = 255 * images.rescale_factor if images.do_rescale else 255
        mean, deviation = (images.image_mean, images.image_std) if images.do_normalize else (0, 1)
        return {
            "image_mean": (np.broadcast_to(mean, 3) / scale).tolist(),
            "image_std": (np.broadcast_to(deviation, 3) / scale).tolist(),
        }

    def server_options(self) -> tuple[str, ...]:
        """Returns the options that make llama-server size pictures as the processor does."""
        return ()

    def prepare(self, image: Image.Image) -> Any:
        """Returns the tensors that the image processor makes of a picture."""
        return self.images([image], return_tensors="pt")

    def tokens_for(self, width: int, height: int) -> int:
        """Returns how many places the projector must fill for a picture of this size."""
        return len(self.placeholders(self.prepare(_blank(width, height))))

    def placeholders(self, pixels: Any) -> list[int]:
        """Returns the ids whose places the projector fills, for the prepared `pixels`."""
        return [self.config.image_token_id] * self.count_tokens(pixels)

    @abstractmethod
    def count_tokens(self, pixels: Any) -> int:
        """Returns how many embeddings the model makes of the prepared `pixels`."""

    @abstractmethod
    def native_size(self) -> tuple[int, int]:
        """Returns the width and height of a small picture that the processor does not resize."""


class Gemma3(Family):
    """Every picture becomes one square, with a fixed number of tokens."""

    resizing = "makes a picture square by black borders, where the processor stretches it"

    def converter_settings(self) -> dict[str, Any]:
        """Adds the number of tokens, which the converter would otherwise take to be 256."""
        return super().converter_settings() | {"image_seq_length": self.config.mm_tokens_per_image}

    def count_tokens(self, pixels: Any) -> int:
        """Returns the fixed number of tokens, for each crop."""
        return len(pixels["pixel_values"]) * self.config.mm_tokens_per_image

    def native_size(self) -> tuple[int, int]:
        """Returns the size of the tower's input."""
        return (self.config.vision_config.image_size,) * 2


class Gemma4(Family):
    """A picture keeps its shape, and is scaled up or down to fill a budget of tokens."""

    # Older ones normalise after the projection, and let the wrong layers see later tokens.
    needs_newer_build = True

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        """Tells of a tower that cannot be run, or attention that llama.cpp infers wrongly."""
        text = config.text_config
        if config.audio_config and config.audio_token_id >= text.vocab_size:
            return "a Gemma 4 whose audio_token_id has no row gets no projector file"
        is_causal = text.use_bidirectional_attention != "vision"
        if is_causal == (text.hidden_size in _CAUSAL_GEMMA4_WIDTHS):
            return None
        return (
            "llama.cpp infers from a Gemma 4's width whether a picture's tokens attend to each "
            "other, and would go against this one's use_bidirectional_attention"
        )

    @property
    def hears(self) -> bool:
        """Whether the model has an audio tower, as the small ones do."""
        return self.config.audio_config is not None

    def server_options(self) -> tuple[str, ...]:
        """Returns limits close to the budget. llama.cpp rounds up as it enlarges a picture."""
        budget = self.images.max_soft_tokens
        # Where a picture's tokens attend to each other, they must all be in one batch.
        batch = ("--ubatch-size", str(budget)) if budget > _DEFAULT_BATCH else ()
        return (*_token_limits(budget * 9 // 10, budget), *batch)

    def count_tokens(self, pixels: Any) -> int:
        """Returns the number of pooled patches."""
        return int(pixels["num_soft_tokens_per_image"][0])

    def native_size(self) -> tuple[int, int]:
        """Returns the squarest size that has the whole budget of tokens."""
        budget = self.images.max_soft_tokens
        rows = next(n for n in range(math.isqrt(budget), 0, -1) if budget % n == 0)
        side = self.images.patch_size * self.images.pooling_kernel_size
        return budget // rows * side, rows * side


class Idefics3(Family):
    """A picture is scaled to a longest edge and cut into square tiles. An overview follows them."""

    def converter_settings(self) -> dict[str, Any]:
        """Adds the longest edge, which is 0 for a processor that makes no tiles.

        Given any other edge, llama.cpp shows a picture that fits one tile twice: as a tile, and as
        the overview. The processor gives only the overview then. Newer builds than 9222 may add the
        tile all the same, and the check of the picture's tokens then refuses the model.
        """
        return super().converter_settings() | {"size": {"longest_edge": self._tiled_edge}}

    def count_tokens(self, pixels: Any) -> int:
        """Returns the tokens of all the tiles and the overview."""
        tower = self.config.vision_config
        side = tower.image_size // tower.patch_size // self.config.scale_factor
        return pixels["pixel_values"].shape[1] * side**2

    def native_size(self) -> tuple[int, int]:
        """Returns the size of one row of tiles. Only the overview is resized then."""
        tile = self.config.vision_config.image_size
        return math.ceil(self._tiled_edge / tile) * tile or tile, tile

    @property
    def _tiled_edge(self) -> int:
        """The longest edge of a picture before it is cut into tiles, or 0 if it is never cut."""
        edge = self.images.size["longest_edge"]
        is_cut = self.images.do_image_splitting and edge > self.config.vision_config.image_size
        return edge if is_cut else 0


class QwenVl(Family):
    """A picture keeps its shape, and is scaled only if it has too few or too many pixels."""

    def server_options(self) -> tuple[str, ...]:
        """Returns the processor's limits on a picture's pixels, in tokens."""
        area = (self.images.patch_size * self.images.merge_size) ** 2
        least = max(self.images.size["shortest_edge"] // area, 1)
        most = min(self.images.size["longest_edge"] // area, _MOST_TOKENS)
        return _token_limits(min(least, most), most)

    def count_tokens(self, pixels: Any) -> int:
        """Returns the number of patches, once neighbours are merged."""
        return int(pixels["image_grid_thw"].prod()) // self.images.merge_size**2

    def native_size(self) -> tuple[int, int]:
        """Returns the size to which the processor brings a picture of 12 by 6 tokens."""
        patch, merged = self.images.patch_size, self.images.patch_size * self.images.merge_size
        pixels = self.prepare(_blank(12 * merged, 6 * merged))
        _, rows, columns = pixels["image_grid_thw"][0].tolist()
        return columns * patch, rows * patch


class Pixtral(Family):
    """A picture keeps its shape, and a token marks the end of each row of patches."""

    def server_options(self) -> tuple[str, ...]:
        """Returns the tokens of a large 4:3 photo, since llama.cpp limits the area and no edge."""
        side = self.images.size["longest_edge"] // self._merged
        return _token_limits(1, min(side * math.ceil(side * 3 / 4), _MOST_TOKENS))

    def prepare(self, image: Image.Image) -> Any:
        """Prepares the picture for merged patches, as the whole processor does."""
        return self.images([image], patch_size=self._merged, return_tensors="pt")

    def placeholders(self, pixels: Any) -> list[int]:
        """Returns the rows with a break between each two, since the projector holds that too."""
        rows, columns = self._grid(pixels)
        row = [self.config.image_token_id] * columns
        return ([*row, self.tokenizer.convert_tokens_to_ids("[IMG_BREAK]")] * rows)[:-1]

    def count_tokens(self, pixels: Any) -> int:
        """Returns the number of merged patches."""
        return math.prod(self._grid(pixels))

    def native_size(self) -> tuple[int, int]:
        """Returns the size to which the processor brings a picture of 8 by 4 tokens."""
        rows, columns = self._grid(self.prepare(_blank(8 * self._merged, 4 * self._merged)))
        return columns * self._merged, rows * self._merged

    @property
    def _merged(self) -> int:
        """The side in pixels of the square that becomes one token."""
        return self.config.vision_config.patch_size * getattr(self.config, "spatial_merge_size", 1)

    def _grid(self, pixels: Any) -> list[int]:
        """Returns how many rows and columns of tokens the prepared `pixels` have."""
        return [int(side) // self._merged for side in pixels["image_sizes"][0]]


# By the model's `model_type`, and its tower's. The converter knows LLaVA only with Pixtral's tower.
_FAMILIES: dict[str | tuple[str, str], type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "qwen2_vl": QwenVl,
    "qwen2_5_vl": QwenVl,
    "qwen3_vl": QwenVl,
    "qwen3_vl_moe": QwenVl,
    "qwen3_5": QwenVl,
    "qwen3_5_moe": QwenVl,
    ("llava", "pixtral"): Pixtral,
    ("mistral3", "pixtral"): Pixtral,
}


def family_class(config: Any) -> type[Family] | None:
    """Returns the family of the model with this config object, or None if it has no known one."""
    tower = getattr(config, "vision_config", None)
    if tower is None:
        return None
    return _FAMILIES.get(config.model_type) or _FAMILIES.get((config.model_type, tower.model_type))


def _blank(width: int, height: int) -> Image.Image:
    """Returns a black picture, for a question to which only its size matters."""
    return Image.new("RGB", (width, height))


def _token_limits(least: int, most: int) -> tuple[str, ...]:
    """Returns llama-server's options for the fewest and the most tokens that a picture gets."""
    return ("--image-min-tokens", str(least), "--image-max-tokens", str(most))
