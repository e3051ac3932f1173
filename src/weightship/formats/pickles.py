"""Reads the data in a pickle without importing or running anything that it names."""

import pickle
from collections.abc import Callable, Mapping
from typing import IO, Any, ClassVar

from weightship.errors import Error, InputError, first_line

MAX_PICKLE_BYTES = 256 << 20


class Inert:
    """Stands in for an object of a pickled class, and keeps what it would have been given.

    Attributes:
        origin: The dotted name of that class or function.
        arguments: What it was called with.
        state: What `__setstate__` would have received.
    """

    origin: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_keywords: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def _discard(self, *_items: Any) -> None:
        """Pickled subclasses of list, dict and set are filled through these methods."""

    __setitem__ = append = extend = add = _discard

    def __call__(self, *arguments: Any) -> "Inert":
        return type(self)(*arguments)


def read_pickle(
    stream: IO[bytes],
    label: str,
    builders: Mapping[str, Any] | None = None,
    persistent: Callable[[Any], Any] | None = None,
) -> Any:
    """Reads one pickle, leaving the stream just after it.

    Args:
        builders: What to use for some dotted names. Every other one becomes an `Inert`.
        persistent: Resolves persistent ids.
    """
    try:
        return _Unpickler(_Bounded(stream, label), builders or {}, persistent).load()
    except Error:
        raise
    # A damaged pickle can raise nearly anything, as the pickle module's docs warn.
    except Exception as error:
        raise InputError(f"{label} is damaged or truncated: {first_line(error)}.") from error


class _Bounded:
    def __init__(self, stream: IO[bytes], label: str) -> None:
        self._stream = stream
        self._label = label
        self._left = MAX_PICKLE_BYTES

    def read(self, size: int) -> bytes:
        self._spend(size)
        return self._stream.read(size)

    def readline(self) -> bytes:
        line = self._stream.readline(self._left + 1)
        self._spend(len(line))
        return line

    def _spend(self, size: int) -> None:
        self._left -= size
        if size < 0 or self._left < 0:
            raise InputError(
                f"{self._label} claims more than the limit of {MAX_PICKLE_BYTES:,} bytes "
                "of pickled data beside its tensors."
            )


# The Python unpickler, because the C one allocates whatever size a damaged file claims.
class _Unpickler(pickle._Unpickler):
    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012
    read: Callable[[int], bytes]
    stack: list[Any]

    def __init__(
        self, stream: Any, builders: Mapping[str, Any], persistent: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(stream, encoding="latin-1")
        self._builders = {"collections.OrderedDict": dict, **builders}
        self._persistent = persistent

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if origin not in self._builders:
            self._builders[origin] = type("Inert", (Inert,), {"origin": origin})
        return self._builders[origin]

    def persistent_load(self, pid: Any) -> Any:
        if self._persistent is None:
            raise pickle.UnpicklingError("unexpected persistent id")
        return self._persistent(pid)

    def _load_build(self) -> None:
        # The stock version would set attributes on anything, our own builders included.
        state = self.stack.pop()
        if isinstance(self.stack[-1], Inert):
            self.stack[-1].state = state

    def _load_bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    dispatch[pickle.BUILD[0]] = _load_build  # type: ignore[assignment]
    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray  # type: ignore[assignment]
