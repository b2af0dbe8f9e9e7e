"""Opens a profile as UTF-8 bytes, whatever its compression and encoding."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from ampdoctor.errors import BadInput

MAX_UNPACKED_BYTES = 32 << 30
MAX_TEXT_BYTES = 256 << 20
# Real traces shrink 10 to 40 times. Checked as the file unpacks, so that a bomb is refused within a second.
MAX_COMPRESSION_RATIO = 500
_CHUNK_BYTES = 4 << 20
_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.broken_archive = False

    def chunks(self) -> Iterator[bytes]:
        decoder = None
        for index, chunk in enumerate(self._unpacked()):
            if index == 0 and (encoding := _marked_encoding(chunk)):
                decoder = codecs.getincrementaldecoder(encoding)("replace")
            yield decoder.decode(chunk).encode() if decoder else chunk

    def head(self) -> bytes:
        return next(self.chunks(), b"")

    def text(self) -> str:
        data = bytearray()
        for chunk in self.chunks():
            data += chunk
            if len(data) > MAX_TEXT_BYTES:
                raise BadInput(
                    f"{self.path} is over {MAX_TEXT_BYTES >> 20} MB, the limit for text. Pass the summary alone."
                )
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = data.decode("cp1252", "replace")
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def _unpacked(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                self._check_size(os.fstat(file.fileno()).st_size, 0)
                packed = file.peek(2)[:2] == b"\x1f\x8b"
                stream = gzip.GzipFile(fileobj=file) if packed else file
                total = 0
                pieces: list[bytes] = []
                pending = 0
                try:
                    # read1 keeps what was unpacked before the damage in a broken archive.
                    while piece := stream.read1(_CHUNK_BYTES):
                        pieces.append(piece)
                        pending += len(piece)
                        if pending >= _CHUNK_BYTES:
                            total += pending
                            self._check_size(total, file.tell() if packed else 0)
                            yield b"".join(pieces)
                            pieces, pending = [], 0
                except (EOFError, zlib.error, gzip.BadGzipFile):
                    self.broken_archive = True
                if pending:
                    yield b"".join(pieces)
        except OSError as error:
            raise BadInput(f"Cannot read {self.path}: {error.strerror or error}. Check the path.") from error

    def _check_size(self, unpacked: int, packed: int) -> None:
        if unpacked > MAX_UNPACKED_BYTES:
            raise BadInput(
                f"{self.path} is over {MAX_UNPACKED_BYTES >> 30} GB unpacked, the limit. Record only a few steps."
            )
        if packed and unpacked > 16 * _CHUNK_BYTES and unpacked > MAX_COMPRESSION_RATIO * packed:
            raise BadInput(
                f"{self.path} unpacks to over {MAX_COMPRESSION_RATIO} times its size, the limit, which no real trace "
                "does. If it is one, unpack it first."
            )


def _marked_encoding(head: bytes) -> str | None:
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return encoding
    sample = head[:200]
    for high, low, encoding in ((sample[1::2], sample[::2], "utf-16-le"), (sample[::2], sample[1::2], "utf-16-be")):
        if len(high) > 1 and high.count(0) > 0.9 * len(high) and 0 not in low:
            return encoding
    return None
