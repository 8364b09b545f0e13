"""Recognise the small text files that Git leaves in place of large files that it did not fetch."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from latentcache.sources.base import Unverifiable

POINTER_START = "version https://git-lfs.github.com/spec/"
POINTER_CAUSE = (
    "it has Git LFS pointers in place of its data; run `git lfs install && git lfs pull` in the "
    "repository"
)
_MAX_POINTER_BYTES = 1024


def is_pointer(file: Path) -> bool:
    with suppress(OSError):
        if os.path.isfile(file) and file.stat().st_size < _MAX_POINTER_BYTES:
            return file.read_bytes().startswith(POINTER_START.encode())
    return False


def explain_pointers(error: Exception, files: Iterable[Path]) -> Exception:
    """Return the error to report for an input that failed with `error`, and is stored in `files`.

    A pointer says nothing about the data, so latents that were cached from it are not stale.
    """
    return Unverifiable(POINTER_CAUSE) if any(map(is_pointer, files)) else error
