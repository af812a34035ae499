"""Reads a GGUF header, in memory and time that are bounded whatever the file claims."""

import itertools
import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

from hostagent.base.sizes import MIB
from hostagent.memory.shape import MAX_LAYERS, Readable, damaged, not_understood, refuse_lfs_pointer

# The largest tokenizers take about 16 MiB, and the largest models have a few thousand tensors.
MAX_HEADER_BYTES = 64 * MIB
MAX_KEYS = 10_000
MAX_TENSORS = 100_000
MAX_STRINGS = 4_000_000
READ_AHEAD_BYTES = MIB

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
# ggml's tensor types, as values in a block and bytes in a block.
_BLOCKS = {
    0: (1, 4), 1: (1, 2), 24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8), 30: (1, 2),
    2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 20: (32, 18), 39: (32, 17),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292),
    16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 21: (256, 110), 22: (256, 82),
    23: (256, 136), 29: (256, 56), 34: (256, 54), 35: (256, 66), 40: (64, 36), 41: (128, 18),
}  # fmt: skip


class LongArray(NamedTuple):
    """Stands for an array that was skipped, such as a tokenizer's."""

    length: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, object]
    tensor_bytes: dict[str, int]
    is_truncated: bool


def read_header(file: Readable) -> Header:
    cursor = _Cursor(file)
    refuse_lfs_pointer(file, start := cursor.take(8))
    if start[:4] != b"GGUF":
        raise damaged(file, "isn't a GGUF file")
    if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        raise not_understood(f"{file.name} is GGUF version {version}, and only 2 and 3 are known")
    tensor_count, key_count = cursor.count("tensors", MAX_TENSORS), cursor.count("keys", MAX_KEYS)
    metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(key_count)}
    tensors = sorted(cursor.tensor() for _ in range(tensor_count))

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise damaged(file, "has an impossible alignment")
    data_bytes = file.size_bytes - (cursor.position + -cursor.position % alignment)
    sizes, data_end = {}, 0
    for tensor, next_offset in zip(
        tensors, [*(tensor.offset for tensor in tensors[1:]), data_bytes], strict=False
    ):
        # A type newer than the table fills the room before the next tensor.
        sizes[tensor.name] = tensor.size_bytes or max(next_offset - tensor.offset, 0)
        data_end = max(data_end, tensor.offset + sizes[tensor.name])
    return Header(metadata, sizes, is_truncated=bool(tensors) and data_end > data_bytes)


class _Tensor(NamedTuple):
    offset: int
    name: str
    size_bytes: int


class _Cursor:
    def __init__(self, file: Readable) -> None:
        self._file = file
        self._data = bytearray()
        self._strings_left = MAX_STRINGS
        self.position = 0

    def take(self, length: int) -> bytes:
        self._load(self.position + length)
        self.position += length
        return bytes(self._data[self.position - length : self.position])

    def number(self, code: str) -> int:
        return int.from_bytes(self.take(struct.calcsize(code)), "little")

    def count(self, what: str, most: int) -> int:
        if (count := self.number("Q")) > most:
            raise damaged(self._file, f"claims {count:,} {what}")
        return count

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> object:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self._numbers(kind, 1)[0]
        kind, length = self.number("I"), self.number("Q")
        if kind == _STRING:
            self._skip_strings(length)
        elif length <= MAX_LAYERS:
            return self._numbers(kind, length)
        else:
            self.take(length * struct.calcsize(self._code(kind)))
        return LongArray(length)

    def tensor(self) -> _Tensor:
        name, rank = self.text(), self.number("I")
        if rank > 4:
            raise damaged(self._file, f"has a tensor of {rank} dimensions")
        values = math.prod(self.number("Q") for _ in range(rank))
        if values > 2**44:
            raise damaged(self._file, "has a tensor of an absurd size")
        block_values, block_bytes = _BLOCKS.get(self.number("I"), (1, 0))
        return _Tensor(self.number("Q"), name, values // block_values * block_bytes)

    def _numbers(self, kind: int, length: int) -> list[object]:
        layout = f"<{length}{self._code(kind)}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self._file, f"has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _skip_strings(self, count: int) -> None:
        """The hot loop: a tokenizer has hundreds of thousands."""
        self._strings_left -= count
        if self._strings_left < 0:
            raise damaged(self._file, f"claims {count:,} strings")
        data, position, length_at = self._data, self.position, struct.Struct("<Q").unpack_from
        for _ in itertools.repeat(None, count):
            if position + 8 > len(data):
                self._load(position + 8)
            position += 8 + length_at(data, position)[0]
        self._load(position)
        self.position = position

    def _load(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise damaged(self._file, f"claims a header of more than {MAX_HEADER_BYTES // MIB} MiB")
        if len(self._data) < end <= self._file.size_bytes:
            wanted = min(
                max(end, 2 * len(self._data), READ_AHEAD_BYTES), self._file.size_bytes, MAX_HEADER_BYTES
            )
            self._data += self._file.read(len(self._data), wanted - len(self._data))
        if len(self._data) < end:
            raise damaged(self._file, "ends inside its header")
