"""Seeded damage that keeps enough of a file's structure to get past a parser's first checks."""

import codecs
import copy
import io
import json
import math
import pickle
import pickletools
import struct
import zipfile
from random import Random
from typing import Any

from google.protobuf.message import Message

NUMBERS = (0, 1, -1, 2, 3, 255, 65_535, 10**6, 2**31 - 1, 2**32, 2**47, 2**63 - 1, 2**64, 10**400)
TEXTS = (
    *("", " ", ".", "..", "../outside", "/absent", "a/b", "\0", "\n", "\ud800", "é", "x" * 5000),
    *("(", "*", "{", "{{", "{% if", "{id}", "${UNSET}", "~nobody-here", "1.10", "no", "-1", "nan"),
)
ODD_VALUES = (
    *NUMBERS,
    *TEXTS,
    *(None, True, False, 0.5, -0.0, 1e308, math.inf, math.nan),
    *([], {}, [[]], [None], [""], [-1], [{}], [0, 2**47, 2**47], {"": None}, {"a": {"b": 1}}),
)
_DEEP = "nest here"
_TWICE_IN_A_LIST = b"p999999\n0(g999999\ng999999\nl"  # PUT, POP, MARK, GET, GET, LIST


def mutate_bytes(content: bytes, chance: Random) -> bytes:
    """Most often near an end, where headers and indexes lie."""
    size = len(content)
    near = min(int(chance.expovariate(1 / 48)), size)
    at = chance.choice((near, size - near, chance.randint(0, size)))
    head, tail = content[:at], content[at:]
    match chance.randrange(10):
        case 0:
            return head
        case 1:
            return head + tail[chance.randint(1, 16) :]
        case 2:
            return head + chance.choice((chance.randbytes(3), tail[:64], bytes(8))) + tail
        case 3 | 4 if tail:
            return head + bytes([tail[0] ^ 1 << chance.randrange(8)]) + tail[1:]
    width = chance.choice((1, 2, 4, 4, 8))
    at -= at % chance.choice((1, width, width))
    number = _other_number(int.from_bytes(content[at : at + width], "little"), chance)
    return content[:at] + (number % 256**width).to_bytes(width, "little") + content[at + width :]


def mutate_value(value: Any, chance: Random, donor: Any = None) -> Any:
    """Changes one place in JSON-like data. Each level is as likely as the next, however wide."""
    donor = value if donor is None else donor
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        value = copy.copy(value)
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        match chance.randrange(14):
            case 0:
                del value[key]
            case 1 if isinstance(value, dict):
                value[_other_text(key, chance)] = value[key]
            case 1:
                value.insert(key, value[key])
            case _:
                value[key] = mutate_value(value[key], chance, donor)
        return value
    match chance.randrange(12), value:
        case 0, _:
            return chance.choice(([value], {"a": value}, _DEEP))
        case 1 | 2, _:
            return _any_part(donor, chance)
        case 3 | 4 | 5 | 6, bool():
            return not value
        case 3 | 4 | 5 | 6, int():
            return _other_number(value, chance)
        case 3 | 4 | 5 | 6, str():
            return _other_text(value, chance)
    return chance.choice(ODD_VALUES)


def as_json(value: Any, chance: Random) -> bytes:
    depth = chance.choice((50, 500, 100_000))
    return json.dumps(value).replace(f'"{_DEEP}"', "[" * depth + "]" * depth).encode()


def mutate_json(content: bytes, chance: Random) -> bytes:
    if chance.random() < 0.1:
        return mutate_text(content, chance)
    value = json.loads(content)
    for _ in range(chance.choice((1, 1, 2))):
        value = mutate_value(value, chance)
    return as_json(value, chance)


def mutate_text(content: bytes, chance: Random) -> bytes:
    if chance.random() < 0.3:
        encoding = chance.choice(("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "latin-1"))
        content = codecs.encode(content.decode().replace("\n", "\r\n"), encoding, "replace")
    return mutate_bytes(content, chance) if chance.random() < 0.8 else content


def mutate_safetensors(content: bytes, chance: Random) -> bytes:
    if chance.random() < 0.2:
        return mutate_bytes(content, chance)
    end = 8 + int.from_bytes(content[:8], "little")
    header = mutate_json(content[8:end], chance)
    return struct.pack("<Q", len(header)) + header + content[end:]


def mutate_pickles(content: bytes, chance: Random, count: int = 1) -> bytes:
    """Changes the opcodes of the `count` pickles that `content` starts with."""
    stream, codes = io.BytesIO(content), []
    for _ in range(count):
        for opcode, argument, start in pickletools.genops(stream):
            if opcode.name != "FRAME":  # Optional, and its length would no longer be right.
                codes.append((content[start : stream.tell()], argument, opcode))
    pieces = [piece for piece, _, _ in codes]
    literals = [at for at, (_, _, code) in enumerate(codes) if _is_literal(code)]
    at = chance.randrange(len(codes))
    match chance.randrange(10):
        case 0:
            del pieces[at]
        case 1:
            pieces[at] = chance.choice(pieces)
        case 2 | 3 | 4:
            pieces[at] += pickle.POP + _odd_pickle(chance)
        case 5:
            pieces[chance.choice(literals)] = pieces[chance.choice(literals)]
        case _:
            at = chance.choice(literals)
            pieces[at] = _pickled(mutate_value(codes[at][1], chance))
    return b"".join(pieces) + stream.read()


def mutate_torch_file(content: bytes, chance: Random) -> bytes:
    if chance.random() < 0.2:
        return mutate_bytes(content, chance)
    if not content.startswith(b"PK"):
        return mutate_pickles(content, chance, count=5)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = chance.choice(list(members))
    match chance.randrange(20):
        case 0:
            del members[name]
        case 1:
            members[name] = mutate_bytes(members[name], chance)
        case _:
            name = next(name for name in members if name.endswith("/data.pkl"))
            members[name] = mutate_pickles(members[name], chance)
    rebuilt = io.BytesIO()
    with zipfile.ZipFile(rebuilt, "w") as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member)
    return rebuilt.getvalue()


def mutate_message(message: Message, chance: Random) -> None:
    """Changes one field somewhere in a protobuf message, in place."""
    owner, field, value = chance.choice(list(_fields(message)))
    is_map = field.message_type and field.message_type.GetOptions().map_entry
    if chance.random() < 0.2 or isinstance(value, Message):
        owner.ClearField(field.name)
    elif is_map:
        del value[chance.choice(sorted(value))]
    elif isinstance(value, str | bytes | int | float):
        setattr(owner, field.name, _other_scalar(value, field, chance))
    elif chance.random() < 0.3:
        value.extend([value[0]] * chance.choice((1, 100)))
    elif field.message_type:
        del value[chance.randrange(len(value))]
    else:
        at = chance.randrange(len(value))
        value[at] = _other_scalar(value[at], field, chance)


def _fields(message: Message) -> Any:
    for field, value in message.ListFields():
        yield message, field, value
        if isinstance(value, Message):
            yield from _fields(value)
        elif field.message_type:
            items = [value[key] for key in sorted(value)] if hasattr(value, "keys") else value
            for item in items:
                if isinstance(item, Message):
                    yield from _fields(item)


def _other_scalar(value: Any, field: Any, chance: Random) -> Any:
    match value:
        case str():
            return _other_text(value, chance).encode(errors="replace").decode()
        case bytes():
            return mutate_bytes(value, chance)
        case bool():
            return not value
        case float():
            return chance.choice((0.0, math.inf, math.nan))
    if field.enum_type:
        return chance.choice(field.enum_type.values).number
    is_wide = field.cpp_type in (field.CPPTYPE_INT64, field.CPPTYPE_UINT64)
    return _other_number(value, chance) % 2 ** (63 if is_wide else 31)


def _other_number(number: int, chance: Random) -> int:
    near = (number + 1, number - 1, number * 2, number // 2, -number)
    return chance.choice(chance.choice((near, NUMBERS)))


def _other_text(text: str, chance: Random) -> str:
    odd = chance.choice(TEXTS)
    return chance.choice((odd, text + odd, odd + text, text[:-1], text.upper()))


def _any_part(value: Any, chance: Random) -> Any:
    while isinstance(value, dict | list) and value and chance.random() < 0.85:
        value = chance.choice(list(value.values()) if isinstance(value, dict) else value)
    return value


def _is_literal(opcode: pickletools.OpcodeInfo) -> bool:
    return "INT" in opcode.name or "UNICODE" in opcode.name


def _pickled(value: Any) -> bytes:
    """The opcodes that push a value, leaving the memo alone."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=2)
    pickler.fast = True
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def _odd_pickle(chance: Random) -> bytes:
    value = chance.choice(ODD_VALUES)
    if chance.random() < 0.85:
        return _pickled(tuple(value) if isinstance(value, list) else value)
    return chance.choice(
        (
            pickle.NONE + pickle.TUPLE1 * 5000,
            pickle.NONE + (pickle.DUP + pickle.TUPLE2) * 60,  # Each level holds the next twice.
            pickle.NONE + _TWICE_IN_A_LIST * 60,
            pickle.EMPTY_LIST * 5000 + pickle.APPEND * 4999,
            pickle.EMPTY_LIST + pickle.DUP + pickle.APPEND,  # It holds itself.
            pickle.BINBYTES8 + struct.pack("<Q", 2**40),
            pickle.LONG_BINGET + struct.pack("<I", 2**31),
            pickle.BINGET + chance.randbytes(1),
            pickle.GLOBAL + b"absent\nClass\n" + pickle.EMPTY_TUPLE + pickle.REDUCE,
        )
    )
