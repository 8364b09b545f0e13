"""`SHA256SUMS`, as `sha256sum` writes it. It proves integrity, not authorship."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from latentcache._util import text
from latentcache.errors import BundleError

SUMS = "SHA256SUMS"


class Audit(NamedTuple):
    listed: int
    changed: list[str]
    missing: list[str]
    unexpected: list[str]

    def faults(self) -> list[str]:
        kinds = "changed", "missing", "unexpected"
        return [f"{kind}: {name}" for kind in kinds for name in getattr(self, kind)]


def write_sums(root: Path) -> None:
    names = sorted(_files(root))
    if odd := [name for name in names if not name.isprintable() or "\\" in name]:
        raise BundleError(f"A bundle cannot list the file {text.quote(odd[0])}. Rename it.")
    lines = (f"{_sha256(root / name)}  {name}\n" for name in names)
    (root / SUMS).write_bytes("".join(lines).encode())


def audit(root: Path) -> Audit:
    listed = _read_sums(root)
    missing = [name for name in listed if not inside(root, name).is_file()]
    changed = [n for n, known in listed.items() if n not in missing and _sha256(root / n) != known]
    # Python leaves bytecode wherever it imports, and a bundle never reads any.
    others = (name for name in _files(root) if not re.search(r"(^|/)__pycache__/[^/]+\.pyc$", name))
    return Audit(len(listed), changed, missing, sorted(set(others) - listed.keys()))


def inside(root: Path, name: str) -> Path:
    """A path that one of the bundle's own files names."""
    written = PureWindowsPath(name)  # It knows the separators and drives of every system.
    is_plain = name.isprintable() and written.parts and ".." not in written.parts
    if is_plain and not written.anchor and (root / name).resolve().is_relative_to(root.resolve()):
        return root / name
    raise BundleError(
        f"{root} names {text.quote(name)}, which leads out of the bundle. Copy the bundle again, "
        "with files in place of links, or ask for a new one."
    )


def _read_sums(root: Path) -> dict[str, str]:
    listed = {}
    for number, line in enumerate((root / SUMS).read_bytes().splitlines(), start=1):
        if match := re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?(.+)", line.decode(errors="replace")):
            listed[match[2]] = match[1]
        elif line.strip():
            raise BundleError(f"Line {number} of {root / SUMS} is garbled. Copy the bundle again.")
    return listed


def _files(root: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        links = (name for name in folders if Path(folder, name).is_symlink())
        names = (Path(folder, name).relative_to(root).as_posix() for name in (*files, *links))
        yield from (name for name in names if name != SUMS)


def _sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
