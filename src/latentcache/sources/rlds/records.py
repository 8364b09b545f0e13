"""Read TFRecord files, and the `tf.train.Example` in each of their records.

A record is a length, its checksum, the content, and the content's checksum. An example is a
protobuf that maps names to lists of bytes, floats or integers. Both are read by position, so a
record is never in memory as a whole, and no size that a file declares is trusted.
"""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import google_crc32c
import numpy as np

from latentcache._util import limits
from latentcache._util.types import Array
from latentcache.errors import SourceError

BYTES, FLOATS, INTEGERS = 1, 2, 3
"""The kinds of list, which are their field numbers in `tf.train.Feature`."""

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
"""The bytes in a value of each of protobuf's other wire types."""
_LONGEST_VARINT, _LONGEST_NAME, _READ_BYTES = 10, 4096, 1 << 20


class Span(NamedTuple):
    """A range of bytes in a file."""

    start: int
    stop: int

    def read(self, file: BinaryIO) -> bytes:
        limits.require_bytes(self.stop - self.start, limits.READ_BYTES, "a feature")
        file.seek(self.start)
        return file.read(self.stop - self.start)


class ValueList(NamedTuple):
    """Where one feature's values are in an example."""

    kind: int
    span: Span

    def items(self, file: BinaryIO) -> list[Span]:
        """Return where each value of a list of bytes is."""
        return self._values(file, BYTES)

    def floats(self, file: BinaryIO) -> Array:
        content = self._packed(file, FLOATS)
        if len(content) % 4:
            raise _malformed()
        return np.frombuffer(content, "<f4")

    def integers(self, file: BinaryIO) -> Array:
        """Decode varints, which have seven bits in each byte, and a top bit if more follow."""
        content = np.frombuffer(self._packed(file, INTEGERS), np.uint8)
        if content.max(initial=0) < 0x80:
            return content.astype(np.int64)
        stops = np.flatnonzero(content < 0x80) + 1
        sizes = np.diff(stops, prepend=0)
        if sizes.sum() != len(content) or sizes.max(initial=0) > _LONGEST_VARINT:
            raise _malformed()
        values = np.zeros(len(stops), np.uint64)
        for at in range(sizes.max(initial=0)):
            has_byte = sizes > at
            bits = content[(stops - sizes + at)[has_byte]] & 0x7F
            values[has_byte] |= bits.astype(np.uint64) << np.uint64(7 * at)
        return values.view(np.int64)

    def _packed(self, file: BinaryIO, kind: int) -> bytes:
        """Join a list's numbers, which a writer may store together or one by one."""
        return b"".join([span.read(file) for span in self._values(file, kind)])

    def _values(self, file: BinaryIO, kind: int) -> list[Span]:
        if self.kind != kind and self.span.start < self.span.stop:
            raise SourceError("its values are of another type than features.json says")
        return [span for number, span in _fields(file, self.span) if number == 1]


def list_records(file: BinaryIO) -> Iterator[Span]:
    """Yield where each record's content is. Nothing can be found after a damaged length."""
    size, position = os.fstat(file.fileno()).st_size, 0
    while position < size:
        start = position + _HEADER.size
        header = Span(position, start).read(file).ljust(_HEADER.size)
        length, checksum = _HEADER.unpack(header)
        if start <= size and _mask(google_crc32c.value(header[:8])) != checksum:
            raise SourceError(f"is damaged at byte {position:,}")
        position = start + length + _CHECKSUM.size
        if position > size:
            raise SourceError("is truncated")
        yield Span(start, start + length)


def check_record(file: BinaryIO, record: Span) -> None:
    """Raise `SourceError` unless a record's content has the checksum that follows it."""
    found = 0
    for start in range(record.start, record.stop, _READ_BYTES):
        piece = Span(start, min(start + _READ_BYTES, record.stop)).read(file)
        found = google_crc32c.extend(found, piece)
    if Span(record.stop, record.stop + _CHECKSUM.size).read(file) != _CHECKSUM.pack(_mask(found)):
        raise SourceError("its record fails its checksum")


def list_features(file: BinaryIO, record: Span) -> Iterator[tuple[str, ValueList]]:
    """Yield the name and the place of each feature in an example, without reading any values."""
    for features in (span for number, span in _fields(file, record) if number == 1):
        for _, entry in _fields(file, features):
            parts = dict(_fields(file, entry))
            if not {1, 2} <= parts.keys() or parts[1].stop - parts[1].start > _LONGEST_NAME:
                raise _malformed()
            name = parts[1].read(file).decode(errors="replace")
            yield name, ValueList(*next(_fields(file, parts[2]), (BYTES, Span(0, 0))))


def _fields(file: BinaryIO, message: Span) -> Iterator[tuple[int, Span]]:
    """Yield the number of each field of a protobuf message, and where its value is."""
    position = message.start
    while position < message.stop:
        file.seek(position)
        head = file.read(2 * _LONGEST_VARINT)
        tag, start = _varint(head, 0)
        if (wire_type := tag & 7) == _DELIMITED:
            size, start = _varint(head, start)
        elif wire_type == _VARINT:
            size = _varint(head, start)[1] - start
        elif not (size := _FIXED_SIZES.get(wire_type, 0)):
            raise _malformed()
        value = Span(position + start, position + start + size)
        if (position := value.stop) > message.stop or tag < 8:
            raise _malformed()
        yield tag >> 3, value


def _varint(content: bytes, start: int) -> tuple[int, int]:
    """Return the varint at `start`, and the position after it."""
    if start < len(content) and content[start] < 0x80:
        return content[start], start + 1
    value = 0
    for at, byte in enumerate(content[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * at
        if byte < 0x80:
            return value, start + at + 1
    raise _malformed()


def _mask(checksum: int) -> int:
    """Convert a CRC-32C to the form in which a TFRecord file stores it."""
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _malformed() -> SourceError:
    return SourceError("its record is not a tf.train.Example")
