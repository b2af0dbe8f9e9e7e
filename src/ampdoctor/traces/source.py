"""Opens a profile, whatever its compression."""

import gzip
import os
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ampdoctor.errors import BadInput
from ampdoctor.text import text_of

MAX_UNPACKED_BYTES = 32 << 30
MAX_TEXT_BYTES = 256 << 20
# Real traces shrink 10 to 40 times. Checked as the file unpacks, so that a bomb is refused within a second.
MAX_COMPRESSION_RATIO = 500
_CHUNK_BYTES = 128 << 10  # it stays in the processor's cache, and its memory is used again for the next
HEAD_CHUNKS = 32  # in which a format must show itself
_UNCHECKED_BYTES = 64 << 20


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.broken_archive = False

    def head(self) -> bytes:
        return b"".join(islice(self.chunks(), HEAD_CHUNKS))

    def text(self) -> str:
        data = bytearray()
        for chunk in self.chunks():
            data += chunk
            if len(data) > MAX_TEXT_BYTES:
                raise BadInput(
                    f"{self.path} is over {MAX_TEXT_BYTES >> 20} MB, the limit for text. "
                    "Pass the summary alone, or a trace in plain UTF-8."
                )
        return text_of(bytes(data))

    def chunks(self) -> Iterator[bytes]:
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
        if packed and unpacked > _UNCHECKED_BYTES and unpacked > MAX_COMPRESSION_RATIO * packed:
            raise BadInput(
                f"{self.path} unpacks to over {MAX_COMPRESSION_RATIO} times its size, the limit, which no real trace "
                "does. If it is one, unpack it first."
            )
