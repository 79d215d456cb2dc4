"""A stored tensor with its rows or columns in another order. Nothing is read until a part of it is asked for."""

import dataclasses

import numpy as np

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.gguf.file import Stored
from mcsd_jax.loading.tensors import Index, Tensor


@dataclasses.dataclass(frozen=True)
class View:
    """A lazy selection of a GGUF tensor's rows, put in the order that `transformers` expects.

    Attributes:
        rows: for each row of the result, its row in the file. For a vector, these are the indices of its items.
        columns: if the columns are reordered too, the index in `transformers`' order of each of the file's columns.
    """

    stored: Stored
    rows: np.ndarray
    columns: np.ndarray | None = None

    def tensor(self) -> Tensor:
        decode = self.stored.type.decode
        shape = list(self.stored.shape)
        shape[self._axis] = len(self.rows)
        if isinstance(decode, str):
            return Tensor(tuple(shape), decode, self._floats)
        if len(shape) > 1:
            return Tensor.quantized(tuple(shape), self._quantized)

        def read_vector(index: Index) -> np.ndarray:
            values = np.asarray(self._quantized((), slice(None)).floats())
            return values[0, self.rows][index]

        return Tensor(tuple(shape), "float32", read_vector)

    def regrouped(self, sizes: tuple[int, int, int, int], start: int = 0) -> "View":
        """Reorders the rows from `start` on, by reshaping them to `sizes` and exchanging the middle two axes."""
        if (len(self.rows) - start) % abs(np.prod(sizes)) or len(self.rows) <= start:
            # The tensor has the wrong size. We leave it alone, so that the loader's shape check reports it by name.
            return self
        moved = self.rows[start:].reshape(sizes).swapaxes(1, 2).ravel()
        return dataclasses.replace(self, rows=np.concatenate([self.rows[:start], moved]))

    @property
    def _axis(self) -> int:
        return max(len(self.stored.shape) - 2, 0)

    def _floats(self, index: Index) -> np.ndarray:
        array = self.stored.octets().view(str(self.stored.type.decode))
        axis = self._axis
        index = (*index, *[slice(None)] * (array.ndim - len(index)))
        array = array[index[:axis]].take(self.rows[index[axis]], axis)
        array = array if self.columns is None else array[..., self.columns.argsort()]
        return array[(*[slice(None)] * (axis + 1), *index[axis + 1 :])]

    def _quantized(self, matrix: tuple[int, ...], rows: slice) -> Quantized:
        kind = self.stored.type
        assert not isinstance(kind.decode, str)
        octets = self.stored.octets()[matrix]
        octets = octets[self.rows[rows]] if octets.ndim > 1 else octets[None]
        weight = kind.decode(octets.reshape(len(octets), -1, kind.bytes))
        if self.columns is None:
            return weight
        return dataclasses.replace(weight, order=self.columns[None].astype(np.int32))
