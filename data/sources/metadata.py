"""Taking the metadata out of a JPEG or PNG that has been decoded once, and leaving its pixels as they are."""

import re

_KEPT_SEGMENTS = (b"JFIF\0", b"Adobe")  # These two say how a JPEG's colours are encoded.
_MARKER = re.compile(rb"\xff+([^\x00\x01\xd0-\xd8\xff])")  # of a segment, or of the image's end


def bare_jpeg(raw: bytes) -> bytes:
    """Return it without EXIF, XMP, comments and whatever follows its end, such as a motion photo's video."""
    parts, kept_from, at = [], 0, 2
    while (marker := _MARKER.search(raw, at)) and marker[1] != b"\xd9":
        at = marker.end() + max(2, int.from_bytes(raw[marker.end() : marker.end() + 2]))
        if marker[1][0] >= 0xE0 and not raw.startswith(_KEPT_SEGMENTS, marker.end() + 2):
            parts.append(raw[kept_from : marker.start()])
            kept_from = at
    return b"".join([*parts, raw[kept_from : marker.end() if marker else None]])


def bare_png(raw: bytes) -> bytes:
    """Return it with its critical chunks alone, whose names begin with a capital."""
    parts, at, name = [raw[:8]], 8, b""
    while at < len(raw) and name != b"IEND":
        end, name = at + 12 + int.from_bytes(raw[at : at + 4]), raw[at + 4 : at + 8]
        parts += [raw[at:end]] * name[:1].isupper()
        at = end
    return b"".join(parts)
