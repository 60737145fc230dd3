"""Reads lines from files as people save them: compressed, in any Unicode form, or cut off."""

import bz2
import codecs
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

from failslow.errors import UserError

CHUNK_BYTES = 2**18
# No line of interest is longer, and a file without line ends must not fill the memory.
LONGEST_LINE = 2**20

_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": partial(zlib.decompressobj, wbits=31),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ": lzma.LZMADecompressor,
}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Use: zstdcat FILE | failslow analyze -",
    b"%PDF": "a PDF. Give the log itself",
}
_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")

Note = Callable[[str], None]


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK_BYTES), b"")


def _inflate(chunks: Iterable[bytes], start: Callable[[], Any], note: Note) -> Iterator[bytes]:
    """Decompress in bounded pieces, keeping all that comes before a cut or a flaw."""
    decompressor = start()
    try:
        for data in chunks:
            while data or not decompressor.eof:
                if decompressor.eof:
                    decompressor = start()
                piece = decompressor.decompress(data, CHUNK_BYTES)
                yield piece
                if decompressor.eof:
                    data = decompressor.unused_data.lstrip(b"\0")
                else:
                    data = getattr(decompressor, "unconsumed_tail", b"")
                    if not piece and not data:
                        break
    except (OSError, zlib.error, lzma.LZMAError):
        note("The compressed data is damaged; only what comes before the damage was read")
    else:
        if not decompressor.eof:
            note("The compressed data is cut off; what comes before the cut was read")


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= 512:
            break
    return head, chain([head], chunks)


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[:256:2], head[1:256:2]
    if 0 not in even and odd.count(0) > len(odd) / 2:
        return "utf-16-le"
    if 0 not in odd and even.count(0) > len(even) / 2:
        return "utf-16-be"
    return "utf-8-sig"


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("failslow.cp1252", _as_windows_text)


def read_lines(chunks: Iterator[bytes], name: str, note: Note) -> Iterator[str]:
    """Lines without colour codes. Each ends in a newline, unless the file's last did not."""
    head, chunks = _peek(chunks)
    for magic, start in _DECOMPRESSORS.items():
        if head.startswith(magic):
            head, chunks = _peek(_inflate(chunks, start, note))
            break
    for magic, problem in _UNREADABLE.items():
        if head.startswith(magic):
            raise UserError(f"{name} is {problem}.")
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(_encoding(head))("failslow.cp1252"), translate=True
    )
    rest = ""
    for chunk in chunks:
        text = rest + decoder.decode(chunk)
        end = text.rfind("\n") + 1
        rest = text[end:][-LONGEST_LINE:]
        yield from io.StringIO(_clean(text[:end]))
    if rest := _clean(rest + decoder.decode(b"", final=True)):
        yield rest


def _clean(text: str) -> str:
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    # Joined files hold several byte-order marks, and a crash can leave a run of zeros.
    return text.replace("\ufeff", "").replace("\0", "").replace("\x1a", "")
