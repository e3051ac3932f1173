"""Reads the data in a pickle without importing or running anything that it names."""

import pickle
from collections.abc import Callable, Mapping
from typing import IO, Any, ClassVar

from weightship.errors import Error, InputError, first_line

MAX_PICKLE_BYTES = 256 << 20
MAX_TUPLE_DEPTH = 100
MAX_NESTED_TUPLE_ITEMS = 10_000_000


class Inert:
    """Stands in for an object of a pickled class, and keeps what it would have been given.

    Attributes:
        origin: The dotted name of that class or function.
        arguments: What it was called with.
        state: What `__setstate__` would have received.
        entries: Its items, where it is a kind of dict.
    """

    origin: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_keywords: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        self.entries = {}
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def _discard(self, *_items: Any) -> None:
        """Pickled subclasses of list and set are filled through these methods."""

    append = extend = add = _discard

    def __call__(self, *arguments: Any) -> "Inert":
        return type(self)(*arguments)


def as_dict(value: Any) -> dict[Any, Any]:
    """The items of a dict or of a pickled subclass of it. Anything else has none."""
    if isinstance(value, Inert):
        return value.entries
    return value if isinstance(value, dict) else {}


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


def _in_turn(first: Callable[[Any], None], second: Callable[[Any], None]) -> Callable[[Any], None]:
    def both(unpickler: Any) -> None:
        first(unpickler)
        second(unpickler)

    return both


# The Python unpickler, because the C one allocates whatever size a damaged file claims.
class _Unpickler(pickle._Unpickler):
    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012
    read: Callable[[int], bytes]
    stack: list[Any]

    def __init__(
        self, stream: Any, builders: Mapping[str, Any], persistent: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(stream, encoding="latin-1")
        self._builders = {"collections.OrderedDict": dict, "torch.Size": tuple, **builders}
        self._persistent = persistent
        # Depth and items by id, with the tuple itself so that the id stays taken.
        self._extents: dict[int, tuple[int, int, tuple[Any, ...]]] = {}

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

    def _check_tuple(self) -> None:
        # Python hashes tuples by unchecked recursion in C. A very deep key would crash it, and
        # one that holds the same tuple twice at each level would never finish.
        made = self.stack[-1]
        inner = [self._extents.get(id(t), (1, len(t))) for t in made if type(t) is tuple]
        if inner:
            depth = 1 + max(extent[0] for extent in inner)
            items = len(made) + sum(extent[1] for extent in inner)
            if depth > MAX_TUPLE_DEPTH:
                raise pickle.UnpicklingError(f"tuples nest more than {MAX_TUPLE_DEPTH} deep")
            if items > MAX_NESTED_TUPLE_ITEMS:
                raise pickle.UnpicklingError(
                    f"nested tuples hold more than {MAX_NESTED_TUPLE_ITEMS:,} items"
                )
            self._extents[id(made)] = (depth, items, made)

    for _code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
        dispatch[_code] = _in_turn(dispatch[_code], _check_tuple)
    dispatch[pickle.BUILD[0]] = _load_build  # type: ignore[assignment]
    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray  # type: ignore[assignment]
