"""Writes and checks a bundle's `SHA256SUMS`, which has the format of the `sha256sum` program.

The checksums show that the files are intact. They do not show who wrote them.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from latentcache._util import text
from latentcache.errors import BundleError

CHECKSUMS = "SHA256SUMS"


class ChecksumAudit(NamedTuple):
    """How a bundle's files differ from `SHA256SUMS`. `BundleReport` has the same attributes."""

    files: int
    """The number of files that are listed."""
    changed: list[str]
    missing: list[str]
    unexpected: list[str]

    def faults(self) -> list[str]:
        """Return a line for each file that differs, such as "missing: policy/card.yaml"."""
        kinds = "changed", "missing", "unexpected"
        return [f"{kind}: {name}" for kind in kinds for name in getattr(self, kind)]


def write_checksums(root: Path) -> None:
    """Write the checksums of all files under `root`."""
    names = sorted(_file_names(root))
    if unlistable := [name for name in names if not name.isprintable() or "\\" in name]:
        raise BundleError(f"A bundle cannot list the file {text.quote(unlistable[0])}. Rename it.")
    lines = (f"{_sha256(root / name)}  {name}\n" for name in names)
    (root / CHECKSUMS).write_bytes("".join(lines).encode())


def audit(root: Path) -> ChecksumAudit:
    """Read every listed file, and compare it with its checksum."""
    listed = _read_checksums(root)
    missing = [name for name in listed if not path_inside(root, name).is_file()]
    changed = [n for n in listed if n not in missing and _sha256(root / n) != listed[n]]
    # Python leaves bytecode wherever it imports. That is harmless, as a bundle never loads any.
    present = {n for n in _file_names(root) if not re.search(r"(^|/)__pycache__/[^/]+\.pyc$", n)}
    return ChecksumAudit(len(listed), changed, missing, sorted(present - listed.keys()))


def path_inside(root: Path, name: str) -> Path:
    """Return `root / name`, or raise if that leads out of `root`.

    Use it for every path that is read from a bundle's files, since anyone may have edited those.
    """
    written = PureWindowsPath(name)  # This class knows the separators and drives of every system.
    is_plain = name.isprintable() and written.parts and ".." not in written.parts
    if is_plain and not written.anchor and (root / name).resolve().is_relative_to(root.resolve()):
        return root / name
    raise BundleError(
        f"{root} names {text.quote(name)}, which leads out of the bundle. Copy the bundle again, "
        "with files in place of links, or ask for a new one."
    )


def _read_checksums(root: Path) -> dict[str, str]:
    """Return the listed checksums by file name."""
    listed = {}
    for number, line in enumerate((root / CHECKSUMS).read_bytes().splitlines(), start=1):
        if match := re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?(.+)", line.decode(errors="replace")):
            listed[match[2]] = match[1]
        elif line.strip():
            raise BundleError(
                f"Line {number} of {root / CHECKSUMS} is garbled. Copy the bundle again."
            )
    return listed


def _file_names(root: Path) -> Iterator[str]:
    """Yield the relative path of every file but `SHA256SUMS`, and of every link to a folder."""
    for folder, folders, files in os.walk(root):
        links = (name for name in folders if Path(folder, name).is_symlink())
        names = (Path(folder, name).relative_to(root).as_posix() for name in (*files, *links))
        yield from (name for name in names if name != CHECKSUMS)


def _sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
