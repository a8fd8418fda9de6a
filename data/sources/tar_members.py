"""Reading a tar from start to end. `tarfile` is ten times slower a member, and takes a damaged header for the end."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Iterator
from io import BufferedIOBase, BufferedReader

BLOCK = 512
MOST_PADDING = 22 * BLOCK  # two empty blocks, and the rest of a record of twenty
_LARGEST = 2**30  # bytes of a member that is held in memory
_CHUNK = 2**20
_ADLER = 65521
_FILES, _NOT_STORED = b"0\x007", b"12S"  # type flags: of regular files, and of links and sparse files
_DECOMPRESSORS = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


class DamagedTar(Exception):
    """Says where a tar stops making sense."""


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.partition(b"\0")[0].strip() or b"0", 8)


def _is_sound(header: bytes) -> bool:
    """Compare a header with its checksum. The low half of Adler-32 is one more than the sum of the bytes."""
    stored = header[148:156]
    return ((zlib.adler32(header) & 0xFFFF) - 1 - sum(stored) + 8 * ord(" ") - _number(stored)) % _ADLER == 0


def _pax_records(body: bytes) -> dict[bytes, bytes]:
    """Parse lines of the form `LENGTH KEY=VALUE`, whose length counts the whole line."""
    records = {}
    while body:
        line, body = body[: (length := int(body.partition(b" ")[0]))], body[length:]
        key, value = line.split(b" ", 1)[1][:-1].split(b"=", 1)
        records[key] = value
    return records


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    has_prefix = header[345] and header[257:263] == b"ustar\0"
    return header[345:500].partition(b"\0")[0] + b"/" + name if has_prefix else name


class TarMembers:
    """Yields each file's name, the offset of its bytes, and the bytes, or None if they cannot be read there."""

    def __init__(self, stream: BufferedReader) -> None:
        start = stream.peek(BLOCK)
        found = [kind for magic, kind in _DECOMPRESSORS.items() if start.startswith(magic)]
        self.compressed = bool(found) and start[257:262] != b"ustar"
        self._stream: BufferedIOBase = found[0](stream) if self.compressed else stream  # type: ignore[operator]
        self._at = 0  # the start of the header that is being read
        self.padding = 0  # the bytes of zeros after the last member, once that has been reached

    def __iter__(self) -> Iterator[tuple[str, int, bytes | None]]:
        try:
            yield from self._members()
        except (ValueError, IndexError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None):  # the disk's fault, since a decompressor's errors have no number
                raise
            raise DamagedTar(f"it is cut short or damaged at byte {self._at:,}") from None

    def _pass_over(self, size: int) -> None:
        while size:
            if not (count := len(self._stream.read(min(size, _CHUNK)))):
                raise EOFError
            size -= count

    def _members(self) -> Iterator[tuple[str, int, bytes | None]]:
        read, extended = self._stream.read, dict[bytes, bytes]()
        while (header := read(BLOCK))[:1] != b"\0" or any(header):
            if len(header) < BLOCK or not _is_sound(header):
                raise EOFError
            kind, size = header[156], _number(header[124:136])
            if extended and kind in _FILES:
                size = int(extended.get(b"size", size))
            size = 0 if kind in b"123456" else size  # links, devices and folders have no bytes, whatever they say
            content, padding = None, -size % BLOCK
            if size > _LARGEST:
                self._pass_over(size + padding)
            elif size < 0 or len(content := read(size)) + len(read(padding)) < size + padding:
                raise EOFError
            if kind in b"xX" and content:
                if b" path=" in content or b" size=" in content:
                    extended |= _pax_records(content)
            elif kind == ord("L") and content:
                extended[b"path"] = content.partition(b"\0")[0]
            elif kind not in b"gK":
                name, extended = extended.get(b"path") or _name(header), {}
                if kind in _FILES:
                    yield name.decode(errors="surrogateescape"), self._at + BLOCK, content
                elif (
                    kind in _NOT_STORED and header[157:257].partition(b"\0")[0] != name
                ):  # tar links a repeat to itself
                    yield name.decode(errors="surrogateescape"), self._at + BLOCK, None
            self._at += BLOCK + size + padding
        self.padding = len(header)
        while rest := read(_CHUNK):
            if rest.count(0) < len(rest):
                raise EOFError
            self.padding += len(rest)
        if self.padding < 2 * BLOCK:
            raise EOFError
