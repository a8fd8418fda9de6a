"""Knowing a photo again, wherever it lies and whatever it is called."""

import hashlib

_START, _METADATA = b"\xff\xd8", {*range(0xE0, 0xF0), 0xFE}  # of a JPEG: its first marker, and APPn and COM


def content_hash(raw: bytes) -> int:
    """Of an image file. A JPEG's leading metadata is left out, since photo managers write keywords there."""
    at = 0
    if raw.startswith(_START):
        at = len(_START)
        while at + 4 <= len(raw) and raw[at] == 0xFF and raw[at + 1] in _METADATA:
            at += 2 + int.from_bytes(raw[at + 2 : at + 4])
    return int.from_bytes(hashlib.sha256(memoryview(raw)[at:]).digest()[:8])


def content_key(hashed: int) -> str:
    """For a table. The letter keeps a spreadsheet from reading it as a number."""
    return f"c{hashed:016x}"


def matches_key(raw: bytes, key: str) -> bool:
    """Return whether a file may be the photo with this key. A key that is not of a content rules nothing out."""
    return not key.startswith("c") or key == content_key(content_hash(raw))
