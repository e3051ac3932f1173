"""Makes the linear layers, embeddings and experts of an mlx-lm model read their weights as they go.

Left alone, MLX would hold every weight, and on a CPU it multiplies some 25 times slower than NumPy.
So these layers read a slab, dequantise it, multiply in NumPy and drop it. Some rows of each
quantised layer also go through MLX's own layer, to show that it answers the same.

The model keeps its own lazy weights. So any other kind of layer, and code that reaches for a
layer's weight, still gets the right answer, but slowly and with that weight held.
"""

import math
import random
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from weightship.inference.measures import relative_error
from weightship.progress import Progress
from weightship.storage.parallel import map_ahead
from weightship.targets.mlx.loading import Loaded, to_mlx, to_numpy
from weightship.targets.mlx.quantisation import PARTS, dequantise, packing_of, to_float32
from weightship.targets.mlx.slabs import RowReader, row_reader, slabs_of
from weightship.tensors.lazy import Tensor

_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
_STREAMED = (nn.Linear, nn.QuantizedLinear, SwitchLinear, QuantizedSwitchLinear, *_EMBEDDINGS)
_SAMPLED_ROWS = 16  # Of each matrix, and so of each expert.


def stream_layers(loaded: Loaded, doing: str, pool: ThreadPoolExecutor) -> dict[str, float]:
    """Makes the layers of the loaded model stream their weights, and log progress as `doing`.

    Cast the model before this, if at all. Returns a dict that fills as the model runs: for each
    quantised layer, the relative error of MLX's own layer on a sample of its rows.
    """
    layers = {
        name: (module, {part: loaded.tensors[f"{name}.{part}"] for part in PARTS if part in module})
        for name, module in loaded.model.named_modules()
        # A subclass may compute anything, and a layer with scales alone is not affine.
        if type(module) in _STREAMED and ("scales" not in module or packing_of(module))
    }
    sizes = {name: sum(t.nbytes for t in parts.values()) for name, (_, parts) in layers.items()}
    run = _Run(pool, Progress(doing, sum(sizes.values())), sizes)
    for name, (module, parts) in layers.items():
        _Layer(name, module, type(module), module.weight, parts, run).take_over()
    return run.errors


def replace_methods(module: Any, **methods: Callable[..., Any]) -> None:
    """Replaces methods of one MLX module. MLX has no hooks, so its class becomes a subclass."""
    module.__class__ = type(type(module).__name__, (type(module),), methods)


@dataclass(frozen=True)
class _Run:
    """What the layers of one model share.

    Attributes:
        unread: The bytes of each layer that `progress` has not counted yet.
        errors: For each quantised layer that has run, the relative error of MLX's own layer.
    """

    pool: ThreadPoolExecutor
    progress: Progress
    unread: dict[str, int]
    errors: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Layer:
    """A module whose weight is one matrix, or one for each expert, with a row for each output.

    Attributes:
        plain: The module's own class.
        lazy_weight: The weight that the module was loaded with.
        parts: That weight, and any scales and biases, by their names in the module.
    """

    name: str
    module: Any
    plain: Any
    lazy_weight: mx.array
    parts: Mapping[str, Tensor]
    run: _Run

    def take_over(self) -> None:
        """Routes the module's calls to this layer."""
        if self.plain in _EMBEDDINGS:
            replace_methods(
                self.module,
                __call__=self._route(self._look_up, self.plain.__call__),
                as_linear=self._route(self._multiply, self.plain.as_linear),
            )
        else:
            replace_methods(self.module, __call__=self._route(self._multiply, self.plain.__call__))

    def _route(self, streamed: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a method for the module, which has `streamed` do the work of its `own` method."""

        def method(module: Any, *arguments: Any, **options: Any) -> mx.array:
            """Streams, unless the model has put in another weight, as Gemma 3n does by clipping."""
            if module.weight is self.lazy_weight:
                return streamed(own, *arguments, **options)
            return own(module, *arguments, **options)

        return method

    def _look_up(self, own: Callable[..., mx.array], ids: mx.array) -> mx.array:
        """Embeds `ids` by the module's `own` method, in a table of just the rows that they name."""
        wanted, places = np.unique(np.array(ids), return_inverse=True)
        table = self._cut(self._readers(), [range(row, row + 1) for row in wanted.tolist()])
        return own(self._module_with(table), mx.array(places.reshape(ids.shape)))

    def _multiply(
        self, own: Callable[..., mx.array], x: mx.array, indices: Any = None, **options: Any
    ) -> mx.array:
        """Returns what the module's `own` method would, computing the products in NumPy.

        For experts, `indices` holds the expert's index for each matrix of inputs in `x`.
        """
        readers, inputs = self._readers(), to_numpy(x.astype(mx.float32))
        routing = () if indices is None else (indices,)
        experts = np.array(indices)[..., None] if routing else np.array(0)
        shape = np.broadcast_shapes(inputs.shape[:-1], experts.shape)
        products = self._products(
            readers,
            np.broadcast_to(inputs, (*shape, x.shape[-1])).reshape(-1, x.shape[-1]),
            np.broadcast_to(experts, shape).reshape(-1),
        )
        dtype = mx.result_type(x, self.module.get("scales", self.lazy_weight))
        output = mx.array(products.reshape(*shape, -1)).astype(dtype)
        if "bias" in self.module:
            bias = self.module.bias
            output += mx.expand_dims(bias[indices], -2) if routing else bias
        if "scales" in self.parts:
            rows, sample = self._sample(readers)
            expected, found = (
                to_numpy(each.astype(mx.float32))
                for each in (output[..., rows], own(sample, x, *routing, **options))
            )
            # A layer may run twice. Unlike `max`, this keeps a NaN.
            worst = np.maximum(self.run.errors.get(self.name, 0), relative_error(expected, found))
            self.run.errors[self.name] = float(worst)
        self.run.progress(self.run.unread.pop(self.name, 0))
        return output

    def _products(
        self, readers: Mapping[str, RowReader], inputs: np.ndarray, experts: np.ndarray
    ) -> np.ndarray:
        """Multiplies each row of `inputs` with the matrix that `experts` names, in float32."""
        height, packing = self.lazy_weight.shape[-2], packing_of(self.module)
        dtype = self.parts["scales" if packing else "weight"].dtype
        outputs = np.empty((len(inputs), height), np.float32)

        def multiply(job: tuple[int, np.ndarray, np.ndarray, range]) -> None:
            """Fills in the outputs of one slab of one expert, for the tokens that go to it."""
            expert, tokens, routed, slab = job
            rows = range(expert * height + slab.start, expert * height + slab.stop)
            parts = [read(rows) for read in readers.values()]
            weights = dequantise(parts, dtype, packing) if packing else to_float32(parts[0], dtype)
            outputs[tokens, slab.start : slab.stop] = routed @ weights.T

        jobs = []
        for expert in np.unique(experts).tolist():
            tokens = np.flatnonzero(experts == expert)
            routed = inputs[tokens]
            jobs += [(expert, tokens, routed, s) for s in slabs_of((height, inputs.shape[1]))]
        list(map_ahead(self.run.pool, multiply, jobs))
        return outputs

    def _sample(self, readers: Mapping[str, RowReader]) -> tuple[slice, Any]:
        """Picks a run of outputs, and returns it with a module of MLX's own that has only those."""
        *experts, height, _ = self.lazy_weight.shape
        count = min(_SAMPLED_ROWS, height)
        first = random.Random(self.name).randint(0, height - count)
        starts = range(first, math.prod(experts) * height, height)
        arrays = self._cut(readers, [range(start, start + count) for start in starts])
        arrays = {part: array.reshape(*experts, count, -1) for part, array in arrays.items()}
        rows = slice(first, first + count)
        if "bias" in self.module:
            arrays["bias"] = self.module.bias[..., rows]
        return rows, self._module_with(arrays)

    def _readers(self) -> dict[str, RowReader]:
        """Returns a reader of rows for the weight, and for any scales and biases."""
        return {part: row_reader(tensor) for part, tensor in self.parts.items()}

    def _cut(self, readers: Mapping[str, RowReader], runs: list[range]) -> dict[str, mx.array]:
        """Reads some runs of rows of each part, as one MLX matrix in the module's present dtype."""
        return {
            part: to_mlx(
                np.concatenate([read(run) for run in runs]), self.parts[part].dtype
            ).astype(self.module[part].dtype)
            for part, read in readers.items()
        }

    def _module_with(self, arrays: Mapping[str, mx.array]) -> Any:
        """Returns a copy of the module in its own class, with `arrays` for those parameters."""
        copy = self.plain.__new__(self.plain)
        vars(copy).update(vars(self.module))
        dict.update(copy, {**self.module, **arrays})  # A module is the dict of its parameters.
        return copy
