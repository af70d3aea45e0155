"""Messages to and from the command: a tag, two lengths, a text of JSON, and bytes."""

from __future__ import annotations

import json
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

    Frame = tuple[bytes, Any, bytes]

# The command's `frames.rs` describes these.
PLAIN, PICKLED, ERROR, END, INDEX, FUNCTION = b"v", b"p", b"e", b".", b"i", b"f"
NEW_LOGS, REQUEST, DUMP, STOPPED, PRUNED = b"l", b"r", b"d", b"s", b"x"

_HEAD = struct.Struct("<cQQ")
_encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().raw_decode


def write(to: IO[bytes], tag: bytes, about: Any = None, data: bytes = b"") -> None:
    text = b"%d" % about if type(about) is int else _encode(about).encode(errors="replace")
    to.write(_HEAD.pack(tag, len(text), len(data)) + text)
    if data:
        to.write(data)


def read(source: IO[bytes]) -> Frame:
    """Raises EOFError if the command has gone."""
    try:
        tag, text_length, data_length = _HEAD.unpack(source.read(_HEAD.size))
        text, data = source.read(text_length), source.read(data_length)
    except (struct.error, ConnectionError):
        raise EOFError from None
    if len(text) < text_length or len(data) < data_length:
        raise EOFError
    return tag, _decode(text.decode())[0], data
