"""Reads the data in a pickle without importing or running anything that it names.

Each class or function that the pickle names is replaced by a subclass of `Inert`, unless the caller
gives a builder for it. Limits on size and nesting keep a damaged file from exhausting memory.
"""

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
        origin: The dotted name of the class, or of the function, that would have built the object.
        arguments: What that class or function was called with.
        state: What `__setstate__` would have received; for most classes, a dict of attributes.
        entries: The object's items, where it is a kind of dict.
    """

    origin: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_keywords: Any) -> "Inert":
        """Makes a stand-in for a pickled object, which keeps only the positional arguments."""
        self = super().__new__(cls)
        self.arguments = arguments
        self.entries = {}
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        """Records in `entries` an item that the pickle adds to a subclass of dict."""
        self.entries[key] = value

    def _discard(self, *_items: Any) -> None:
        """Ignores the items that pickle adds to a subclass of list or set."""

    append = extend = add = _discard

    def __call__(self, *arguments: Any) -> "Inert":
        """Returns a new stand-in with these arguments, for a pickle that calls this object."""
        return type(self)(*arguments)


def as_dict(value: Any) -> dict[Any, Any]:
    """Returns the items of a dict or of a pickled subclass of dict, and {} for anything else."""
    if isinstance(value, Inert):
        return value.entries
    return value if isinstance(value, dict) else {}


def read_pickle(
    stream: IO[bytes],
    label: str,
    builders: Mapping[str, Any] | None = None,
    persistent: Callable[[Any], Any] | None = None,
) -> Any:
    """Unpickles the next value in a stream, without importing or running anything that it names.

    The stream is left just after that value.

    Args:
        label: Names the file in errors.
        builders: What to use for a class or function, by its dotted name. Any other is replaced by
            an `Inert`, which only records its arguments and state.
        persistent: Resolves persistent ids, by which a pickle refers to data outside itself.

    Raises:
        InputError: The pickle is damaged, truncated or over a limit.
    """
    try:
        return _Unpickler(_BoundedStream(stream, label), builders or {}, persistent).load()
    except Error:
        raise
    # A damaged pickle can raise nearly anything, as the pickle module's docs warn.
    except Exception as error:
        raise InputError(f"{label} is damaged or truncated: {first_line(error)}.") from error


class _BoundedStream:
    """A stream that raises InputError when more than MAX_PICKLE_BYTES are asked of it in all."""

    def __init__(self, stream: IO[bytes], label: str) -> None:
        self._stream = stream
        self._label = label
        self._bytes_left = MAX_PICKLE_BYTES

    def read(self, size: int) -> bytes:
        """Reads `size` bytes, or raises InputError if the total would pass `MAX_PICKLE_BYTES`."""
        self._spend(size)
        return self._stream.read(size)

    def readline(self) -> bytes:
        """Reads a line, or raises InputError if the total would pass `MAX_PICKLE_BYTES`."""
        line = self._stream.readline(self._bytes_left + 1)
        self._spend(len(line))
        return line

    def _spend(self, size: int) -> None:
        """Adds `size` to the bytes read, and raises InputError if they pass `MAX_PICKLE_BYTES`."""
        self._bytes_left -= size
        if size < 0 or self._bytes_left < 0:
            raise InputError(
                f"{self._label} claims more than the limit of {MAX_PICKLE_BYTES:,} bytes "
                "of pickled data beside its tensors."
            )


def _in_turn(first: Callable[[Any], None], second: Callable[[Any], None]) -> Callable[[Any], None]:
    """Returns a pickle opcode handler that runs the handler `first` and then `second`."""

    def both(unpickler: Any) -> None:
        """Calls the opcode handlers `first` and then `second` on the unpickler."""
        first(unpickler)
        second(unpickler)

    return both


class _Unpickler(pickle._Unpickler):
    """An unpickler that imports nothing, and calls only builders and `Inert` classes.

    It extends the Python unpickler, because the C one allocates whatever size a damaged file
    claims.
    """

    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012
    read: Callable[[int], bytes]
    stack: list[Any]

    def __init__(
        self, stream: Any, builders: Mapping[str, Any], persistent: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(stream, encoding="latin-1")
        self._builders = {"collections.OrderedDict": dict, "torch.Size": tuple, **builders}
        self._persistent = persistent
        # By a nested tuple's id: its depth, its count of items, and itself, to keep the id taken.
        self._tuple_sizes: dict[int, tuple[int, int, tuple[Any, ...]]] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Returns a stand-in for a class or function that the pickle names, without importing it.

        That is the replacement registered for `module.name`, such as `dict` for
        `collections.OrderedDict`, or else a subclass of `Inert`, which only records its arguments
        and state.
        """
        origin = f"{module}.{name}"
        if origin not in self._builders:
            self._builders[origin] = type("Inert", (Inert,), {"origin": origin})
        return self._builders[origin]

    def persistent_load(self, pid: Any) -> Any:
        """Resolves a pickle's reference to outside data, such as a torch storage.

        It calls the `persistent` function given to the constructor, and raises UnpicklingError if
        there is none.
        """
        if self._persistent is None:
            raise pickle.UnpicklingError("unexpected persistent id")
        return self._persistent(pid)

    def _load_build(self) -> None:
        """Handles pickle's BUILD opcode, which gives an object its state, without running its code.

        A stand-in for an unknown class (`Inert`) stores the state, and for any other object it is
        dropped. The stock handler would set attributes even on the functions that build tensors.
        """
        state = self.stack.pop()
        if isinstance(self.stack[-1], Inert):
            self.stack[-1].state = state

    def _load_bytearray(self) -> None:
        """Handles pickle's BYTEARRAY8 opcode by reading plain bytes.

        The stock handler would allocate the claimed size before `MAX_PICKLE_BYTES` is checked.
        """
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    def _check_tuple(self) -> None:
        """Raises UnpicklingError if the tuple just built holds tuples too deep or too large.

        The limits are `MAX_TUPLE_DEPTH`, and `MAX_NESTED_TUPLE_ITEMS` in all. Python hashes tuples
        by unchecked recursion in C. A very deep key would crash it, and one that holds the same
        tuple twice at each level would never finish.
        """
        made = self.stack[-1]
        inner = [self._tuple_sizes.get(id(t), (1, len(t))) for t in made if type(t) is tuple]
        if inner:
            depth = 1 + max(sizes[0] for sizes in inner)
            items = len(made) + sum(sizes[1] for sizes in inner)
            if depth > MAX_TUPLE_DEPTH:
                raise pickle.UnpicklingError(f"tuples nest more than {MAX_TUPLE_DEPTH} deep")
            if items > MAX_NESTED_TUPLE_ITEMS:
                raise pickle.UnpicklingError(
                    f"nested tuples hold more than {MAX_NESTED_TUPLE_ITEMS:,} items"
                )
            self._tuple_sizes[id(made)] = (depth, items, made)

    for _code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
        dispatch[_code] = _in_turn(dispatch[_code], _check_tuple)
    dispatch[pickle.BUILD[0]] = _load_build  # type: ignore[assignment]
    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray  # type: ignore[assignment]
