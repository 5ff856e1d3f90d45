"""Decodes tf.Example messages. NumPy takes each step through protobuf's wire format for a whole block at once."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamrun.formats.readers.tfrecord.frames import Block

MAX_FEATURES = 10_000

# A tag is a field's number and its wire type. These are all that a tf.Example has.
_FIRST, _SECOND, _THIRD, _ONE_INTEGER, _ONE_FLOAT = 0x0A, 0x12, 0x1A, 0x08, 0x0D
_KINDS = {_FIRST: "bytes", _SECOND: "float32", _THIRD: "int64"}
_ITEM_TAGS = {"bytes": (_FIRST,), "float32": (_FIRST, _ONE_FLOAT), "int64": (_FIRST, _ONE_INTEGER)}
_LOW_BYTES = np.array([*(256**count - 1 for count in range(8)), -1, -1, -1])  # a mask for a varint of each width
_GAPS = [(1, 0x7F007F007F007F00), (2, 0x3FFF00003FFF0000), (4, 0x0FFFFFFF00000000)]  # a shift, and the bits it moves
_NOT_AN_EXAMPLE = "the record is not a tf.Example."
_WORTH_A_VECTOR = 24  # with fewer messages, a plain loop is faster


class Feature(NamedTuple):
    """A feature in the records of a block that have it."""

    kind: str  # bytes, float32 or int64
    records: np.ndarray
    counts: np.ndarray
    values: pa.Array


class _Fields(NamedTuple):
    """Fields in the order of their bytes. Each belongs to the message at `owners` among those that were split."""

    owners: np.ndarray
    tags: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def at(self, which: np.ndarray) -> "_Fields":
        return _Fields(*(part[which] for part in self))


class _Malformed(Exception):
    def __init__(self, position: int, message: str = _NOT_AN_EXAMPLE) -> None:
        super().__init__(message)
        self.position = position


def features_of(block: Block, chosen: Container[str] | None) -> tuple[dict[str, Feature], list[str]]:
    """The chosen features, or all, and the names of all."""
    try:
        return _Decoder(block.content).features(block, chosen)
    except _Malformed as error:
        raise block.places.mistake(int(np.searchsorted(block.ends, error.position)), str(error)) from None


class _Decoder:
    def __init__(self, content: bytes) -> None:
        self.content, self.octets = content, np.frombuffer(content, np.uint8)

    def features(self, block: Block, chosen: Container[str] | None) -> tuple[dict[str, Feature], list[str]]:
        # Each split goes one level down: Example, Features, a map entry, Feature, and then a list of one kind.
        maps = self._split(block, _FIRST, _SECOND)
        _refuse(maps.tags == _SECOND, maps.starts, "the record is a tf.SequenceExample, and only tf.Example is read.")
        entries = self._split(maps, _FIRST)
        parts = self._split(entries, _FIRST, _SECOND)
        keys, values = (parts.at(np.flatnonzero(parts.tags == tag)) for tag in (_FIRST, _SECOND))
        _refuse(np.bincount(keys.owners, minlength=len(entries.tags)) != 1, entries.starts)
        lists = self._split(values, *_KINDS)
        entry = values.owners[lists.owners]
        _refuse(np.diff(entry) == 0, lists.starts)

        coded = self._strings(keys).dictionary_encode()
        if len(coded.dictionary) > MAX_FEATURES:
            raise _Malformed(0, f"from here on, the records have more than {MAX_FEATURES:,} different features.")
        names = [name.decode(errors="backslashreplace") for name in coded.dictionary.to_pylist()]
        codes = coded.indices.to_numpy().astype(np.uint16)[entry]
        records = maps.owners[entries.owners][entry]
        groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes, minlength=len(names)).cumsum())
        found = {
            name: self._feature(name, lists.at(group), records[group])
            for name, group in zip(names, groups, strict=False)
            if len(group) and (chosen is None or name in chosen)
        }
        return found, names

    def _feature(self, name: str, lists: _Fields, records: np.ndarray) -> Feature:
        kind = _KINDS[lists.tags[0]]
        _refuse(np.diff(records) == 0, lists.starts, f"the record has feature '{name}' twice.")
        _refuse(lists.tags != lists.tags[0], lists.starts, changed_kind(name, kind))
        items = self._split(lists, *_ITEM_TAGS[kind])
        values, sizes = self._strings(items), None
        if kind != "bytes":
            lengths = items.ends - items.starts
            octets = np.frombuffer(values.buffers()[2] or b"", np.uint8, lengths.sum())
            if kind == "float32":
                _refuse(lengths % 4 != 0, items.starts)
                values, sizes = pa.array(octets.view("<f4")), lengths // 4
            else:
                _refuse((self.octets[items.ends - 1] > 127) & (lengths > 0), items.starts)
                values, sizes = _integers(octets, lengths.cumsum(), items.starts)
        return Feature(kind, records, np.bincount(items.owners, sizes, len(records)).astype(np.int64), values)

    def _split(self, messages: Block | _Fields, *allowed: int) -> _Fields:
        """The fields of many messages, whose tags must be among the `allowed`."""
        owners = np.flatnonzero(messages.starts < messages.ends)
        at, limits = messages.starts[owners], messages.ends[owners]
        found = []
        while len(at) >= _WORTH_A_VECTOR:
            fields = self._fields_at(owners, at, limits, allowed)
            found.append(fields)
            going = np.flatnonzero(fields.ends < limits)
            owners, at, limits = owners[going], fields.ends[going], limits[going]
        if len(at) or not found:
            rest = [self._walk(start, limit) for start, limit in zip(at.tolist(), limits.tolist(), strict=True)]
            counts = np.array([len(positions) for positions in rest], np.int64)
            at = np.array([position for positions in rest for position in positions], np.int64)
            found.append(self._fields_at(owners.repeat(counts), at, limits.repeat(counts), allowed))
        if len(found) == 1:
            return found[0]
        fields = _Fields(*map(np.concatenate, zip(*found, strict=True)))
        return fields.at(np.argsort(fields.starts, kind="stable"))

    def _fields_at(self, owners: np.ndarray, at: np.ndarray, limits: np.ndarray, allowed: tuple[int, ...]) -> _Fields:
        """The field that begins at each position: a tag, then a varint that is its length, then its bytes."""
        tags, after = self.octets[at], at + 1
        _refuse(np.all([tags != tag for tag in allowed], axis=0), at)
        lengths, starts = self.octets[after].astype(np.int64), at + 2
        longer = np.flatnonzero(lengths > 127)
        lengths &= 127
        for shift in range(7, 70, 7):
            if not len(longer):
                break
            octets = self.octets.take(starts[longer], mode="clip").astype(np.int64)
            lengths[longer] |= (octets & 127) << shift
            starts[longer] += 1
            longer = longer[octets > 127]
        ends = starts + lengths
        unpacked = (tags & 7) != 2  # a lone number, with no length before it
        if unpacked.any():
            ends = np.where(unpacked, np.where(tags == _ONE_FLOAT, after + 4, starts), ends)
            starts = np.where(unpacked, after, starts)
        _refuse((ends > limits) | (ends < starts), at)
        return _Fields(owners, tags, starts, ends)

    def _walk(self, at: int, limit: int) -> list[int]:
        """Where the fields of one message begin. `_fields_at` checks them."""
        content, found = self.content, []
        while at < limit:
            found.append(at)
            tag = content[at]
            if tag == _ONE_FLOAT:
                at += 5
                continue
            number = 0
            for shift in range(0, 70, 7):
                at += 1
                if at >= limit:
                    raise _Malformed(found[-1])
                number |= (content[at] & 127) << shift
                if content[at] < 128:
                    break
            else:
                raise _Malformed(found[-1])
            at += 1
            if tag != _ONE_INTEGER:  # so the number was a length
                at += number
        return found

    def _strings(self, fields: _Fields) -> pa.Array:
        """A copy of the fields' bytes: every other element of an array that also holds the gaps between them."""
        offsets = np.append(0, np.stack([fields.starts, fields.ends], 1))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.content)]
        with_gaps = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
        return with_gaps.take(np.arange(1, len(with_gaps), 2))


def changed_kind(name: str, earlier: str) -> str:
    return f"feature '{name}' has another type here than in earlier records, where it is {earlier}."


def _integers(octets: np.ndarray, edges: np.ndarray, positions: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Decodes varints, and counts those up to each of the `edges`."""
    starts = np.flatnonzero(np.append(True, octets < 128))
    widths = np.diff(starts)
    counts = np.diff(np.searchsorted(starts, edges), prepend=0)
    starts = starts[:-1]
    padded = np.append(octets & 127, np.zeros(8, np.uint8))
    widest = widths.max(initial=1)
    if widest > 10:
        raise _Malformed(positions[np.searchsorted(edges, starts[widths.argmax()], side="right")])
    # One load gets a number's first eight bytes. Their gaps are then closed in pairs, fours and eights.
    values = np.ndarray(len(octets), "<i8", padded, strides=(1,))[starts]
    values &= _LOW_BYTES[widths]
    for gap, upper in _GAPS[: (int(widest) - 1).bit_length()]:
        moved = values & upper
        values ^= moved
        values |= np.right_shift(moved, gap, out=moved)
    for byte in range(8, widest):
        longer = np.flatnonzero(widths > byte)
        values[longer] |= padded[starts[longer] + byte].astype(np.int64) << 7 * byte
    return pa.array(values), counts


def _refuse(wrong: np.ndarray, positions: np.ndarray, message: str = _NOT_AN_EXAMPLE) -> None:
    if wrong.any():
        raise _Malformed(positions[wrong.argmax()], message)
