"""The rows that new tokens start with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from weightship.tensors.lazy import Tensor
from weightship.tensors.sums import MeanRows
from weightship.tensors.views import rows_of, stacked, transposed


@dataclass(frozen=True)
class NewRows:
    """Ids from `first` up to `stop` are new; the rows of the first `real` ids were trained.

    Attributes:
        described: For some new ids, the tokens whose mean they take in place of all real ones.
    """

    real: int
    first: int
    stop: int
    described: Mapping[int, Sequence[int]]

    def added_to(self, tensor: Tensor, axis: int = 0) -> Tensor:
        if axis:
            return transposed(self.added_to(transposed(tensor)))

        def mean_of(rows: Tensor, count: int) -> Tensor:
            return MeanRows((count, *tensor.shape[1:]), tensor.dtype, rows)

        real, length = rows_of(tensor, 0, self.real), tensor.shape[0]
        parts, done = [rows_of(tensor, 0, self.first)], self.first
        for index, tokens in sorted(self.described.items()):
            rows = stacked([rows_of(tensor, token, token + 1) for token in tokens], tensor.dtype)
            parts += [mean_of(real, index - done), mean_of(rows, 1)]
            done = index + 1
        parts += [mean_of(real, self.stop - done), rows_of(tensor, min(self.stop, length), length)]
        return stacked(parts, tensor.dtype)
