"""Writes TFRecord files for tests, straight from the formats' definitions."""

import struct

import google_crc32c


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(values, packed=True):
    """A list of ints, floats or bytes. An empty one is of ints, and None is a feature of no kind."""
    if values is None:
        return b""
    if values and isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    is_float = bool(values) and isinstance(values[0], float)
    items = [struct.pack("<f", value) if is_float else varint(value) for value in values]
    tag = b"\x0d" if is_float else b"\x08"
    return field(2 if is_float else 3, field(1, b"".join(items)) if packed else b"".join(tag + item for item in items))


def example(features, packed=True):
    entries = (field(1, name.encode()) + field(2, feature(values, packed)) for name, values in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def checksum(content):
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(content):
    length = struct.pack("<Q", len(content))
    return length + checksum(length) + content + checksum(content)


def records(rows, packed=True):
    return b"".join(framed(example(row, packed)) for row in rows)
