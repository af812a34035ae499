"""A log that someone saved, however they saved it."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from hostagent.base.codec import encoding_of
from hostagent.base.sizes import GIB, KIB
from hostagent.findings import Invalid

MAX_CHARACTERS = GIB
MAX_LINE_CHARACTERS = 64 * KIB


def lines(source: Path | BinaryIO) -> Iterator[str]:
    try:
        with source.open("rb") if isinstance(source, Path) else source as raw:
            buffered = io.BufferedReader(cast(io.RawIOBase, raw))
            start = buffered.peek(2)[:2]
            content = gzip.GzipFile(fileobj=buffered) if start == b"\x1f\x8b" else buffered
            text, read = io.TextIOWrapper(content, encoding_of(start), errors="replace"), 0
            while line := text.readline(MAX_LINE_CHARACTERS):
                if (read := read + len(line)) > MAX_CHARACTERS:
                    raise Invalid.of(
                        "file-too-large", "The log is longer than 1 GiB.", "Give only its last run."
                    )
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise Invalid.of("file-unreadable", f"Can't read the log: {error}.", "Check the path.") from error
