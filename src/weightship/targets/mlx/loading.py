"""Has mlx-lm load a folder, and gives the model's parameters as lazy tensors that hold nothing.

MLX reads a tensor whole, and keeps it for as long as the model lives. But most parameters are just
a tensor of a file under some name, or several of them stacked, as experts are. Those can be read by
rows. So mlx-lm's loader decides what each parameter is, and is watched to learn where it lies.
"""

import functools
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import load_config, load_model

from weightship.checkpoints.formats.safetensors_file import read_header
from weightship.storage.files import LocalFile
from weightship.targets.mlx.adapting import config_for_mlx, weights_for_mlx
from weightship.tensors.arrays import array_dtype
from weightship.tensors.lazy import ArrayReader, ArrayTensor, Observer, Tensor, arrays_by_rows
from weightship.tensors.views import Joined


@dataclass(frozen=True)
class Loaded:
    """A model that mlx-lm has built from a folder, of which no weight has been read.

    Attributes:
        tensors: Its parameters, by their names in the model. Reading them leaves the model lazy.
    """

    model: Any
    tensors: Mapping[str, Tensor]


@dataclass(frozen=True)
class Computed(ArrayTensor):
    """A parameter that MLX computes, as when mlx-lm splits or transposes a tensor of a file.

    Attributes:
        lazy_array: Returns the parameter as an MLX array that nothing else holds.
    """

    lazy_array: Callable[[], mx.array]

    @classmethod
    def like(cls, array: mx.array, lazy_array: Callable[[], mx.array]) -> "Computed":
        """Returns the tensor that `lazy_array` gives, which has the shape and dtype of `array`."""
        return cls(array.shape, _dtype_name(array), lazy_array)

    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Computes the whole tensor, and returns a function that gives a flat range of it.

        Call this on the thread that loaded the model. Any thread may call the result.
        """
        values = np.atleast_2d(to_numpy(self.lazy_array()))

        # Half of a fused tensor is a strided view, which flattening would copy whole.
        def read_rows(first: int, last: int) -> np.ndarray:
            """Copies out the rows from `first` up to `last`, counted across all leading axes."""
            rows = np.unravel_index(np.arange(first, last), values.shape[:-1])
            return np.ascontiguousarray(values[rows])

        return arrays_by_rows(values.shape[-1], read_rows)


def load(folder: Path, *, is_saved: bool = False, is_reference: bool = False) -> Loaded:
    """Loads an export, or the saved model, lazily with mlx-lm, which may raise anything.

    With `is_reference`, the saved weights lie beside an export's config, which is taken as it is.
    mlx-lm then gets the 16-bit vectors in float32, since it computes with them as it loads, in
    their own dtype: it adds 1 to the norms of Qwen3.5 and Qwen3-Next, for one.
    """
    origins = _Origins()

    def load_with(read_file: Callable[[str], Any]) -> Any:
        """Returns the model whose arrays come from `read_file`."""
        read = (lambda path: _with_wide_vectors(read_file(path))) if is_reference else read_file
        return load_lazily(folder, read, is_saved=is_saved, keeps_config=is_reference)

    with mock.patch.object(mx, "stack", origins.stack):
        model = load_with(origins.load)
    spares: dict[str, mx.array] = {}

    def take_spare(name: str) -> mx.array:
        """Takes a parameter out of a further lazy load, so that it is freed after its use."""
        if name not in spares:
            spares.update(parameters_of(load_with(mx.load)))
        return spares.pop(name)

    tensors = {
        name: origins.of(array) or Computed.like(array, functools.partial(take_spare, name))
        for name, array in parameters_of(model).items()
    }
    return Loaded(model, tensors)


def load_lazily(
    folder: Path, read_file: Callable[[str], Any], *, is_saved: bool, keeps_config: bool = False
) -> Any:
    """Returns mlx-lm's model of a folder, whose files' arrays come from `read_file`.

    The saved model is restated for mlx-lm, with its config unless `keeps_config`. An export is
    loaded as it is, as its users load it.
    """
    config = load_config(folder)

    def read_restated(path: str) -> Any:
        """Returns the arrays of one of the saved model's files, as mlx-lm needs them."""
        return weights_for_mlx(read_file(path), config)

    with mock.patch.object(mx, "load", read_restated if is_saved else read_file):
        restated = config_for_mlx(config) if is_saved and not keeps_config else None
        return load_model(folder, lazy=True, model_config=restated)[0]


def parameters_of(model: Any) -> dict[str, mx.array]:
    """Returns the parameters of an MLX module, by their dotted names."""
    return dict(tree_flatten(model.parameters()))


def to_numpy(array: mx.array) -> np.ndarray:
    """Computes an MLX array, and returns a NumPy view of it, with bfloat16 as unsigned integers."""
    bits = array.view(mx.uint16) if array.dtype == mx.bfloat16 else array
    mx.eval(bits)  # Unlike the conversion below, this lets other threads run meanwhile.
    return np.asarray(bits).view(array_dtype(_dtype_name(array)))


def to_mlx(values: np.ndarray, dtype: str) -> mx.array:
    """Copies a NumPy array that holds elements of `dtype` into an MLX array of that dtype."""
    return mx.array(values).view(getattr(mx, dtype))


def _with_wide_vectors(arrays: Mapping[str, mx.array]) -> dict[str, mx.array]:
    """Returns a file's lazy arrays, with each 16-bit vector in float32."""
    narrow = (mx.bfloat16, mx.float16)
    return {
        name: array.astype(mx.float32) if array.ndim == 1 and array.dtype in narrow else array
        for name, array in arrays.items()
    }


class _Origins:
    """Stands in for `mx.load` and `mx.stack`, and notes which stored tensors their arrays are."""

    def __init__(self) -> None:
        self._load, self._stack = mx.load, mx.stack
        # By the array's id, which no other gets while the array is held here.
        self._noted: dict[int, tuple[mx.array, str, Tensor]] = {}

    def load(self, path: str) -> Any:
        """Calls `mx.load` on a safetensors file, and notes where each of its arrays lies."""
        arrays: Any = self._load(path)
        for name, stored in read_header(LocalFile(Path(path)))[0].items():
            self._note(arrays[name], stored)
        return arrays

    def stack(self, arrays: Sequence[mx.array], *axis: Any, **options: Any) -> mx.array:
        """Calls `mx.stack`, and notes the result if it is stored tensors one after another."""
        stacked = self._stack(list(arrays), *axis, **options)
        parts = tuple(filter(None, map(self.of, arrays)))
        is_plain = not any(axis) and not options.get("axis")
        if is_plain and len(parts) == len(arrays) and len({part.dtype for part in parts}) == 1:
            self._note(stacked, Joined(stacked.shape, parts[0].dtype, parts))
        return stacked

    def of(self, array: mx.array) -> Tensor | None:
        """Returns the stored tensor that `array` is, or None if MLX has to compute it."""
        if id(array) not in self._noted:
            return None
        _, graph, tensor = self._noted[id(array)]
        # `array *= 2`, as in Falcon-H1's loader, keeps the object and changes its graph.
        return tensor if _graph_of(array) == graph else None

    def _note(self, array: mx.array, tensor: Tensor) -> None:
        """Notes that `array` is `tensor`, unless MLX has read it as another dtype."""
        if _dtype_name(array) == tensor.dtype:
            self._noted[id(array)] = (array, _graph_of(array), tensor)


def _graph_of(array: mx.array) -> str:
    """Returns a text that names each operation which the lazy `array` is still to be made by."""
    mx.export_to_dot(text := io.StringIO(), array)
    return text.getvalue()


def _dtype_name(array: mx.array) -> str:
    """Returns the name of an MLX array's dtype, such as "bfloat16"."""
    return str(array.dtype).removeprefix("mlx.core.")
