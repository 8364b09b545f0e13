"""Names the files in a bundle's folder, and opens that folder for reading.

A bundle of one policy has the same layout as a comparison set. Each policy has a subfolder, whose
name is the policy's label. docs/bundles.md lists the files.
"""

import json
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import latentcache
from latentcache._util import text
from latentcache._util.paths import absolute
from latentcache.bundle.checksums import CHECKSUMS, audit, path_inside
from latentcache.errors import BundleError

FORMATS = (1, 2)
"""The formats that can be read. A bundle gets the lowest that can hold its contracts."""
# These are at the top of a bundle. `RUNTIME` is the folder of source code.
MARKER, MANIFEST, RUNTIME = "bundle.json", "manifest.json", "runtime"
# These are in each policy's folder.
CONTRACT, PROVENANCE, CARD = "contract.json", "provenance.json", "card.yaml"
WEIGHTS, STATISTICS = "policy.safetensors", "statistics.safetensors"
RECORDING = "recording.safetensors"


class BundleDir:
    """A bundle's folder, opened for reading. It runs none of the bundle's code."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Open the bundle at `path`, which may also be the folder of one of its policies."""
        given = absolute(path).resolve()
        is_policy = not is_bundle(given) and is_bundle(given.parent) and given.is_dir()
        self.root = given.parent if is_policy else given
        self._label = given.name if is_policy else None
        if not (self.root / CHECKSUMS).is_file():
            cause = f"{given} has no {CHECKSUMS}, so it is no whole bundle. Name one, or copy it"
            if is_bundle(backup := backup_path(given)):
                cause = f"An export to {given} was cut off. Rename {backup} back to it, or export"
            raise BundleError(f"{cause} again.")

    def require_intact(self) -> None:
        """Raise if any file is changed, missing or unexpected."""
        with explain_damage(self.root):
            faults = audit(self.root).faults()
        if faults:
            raise BundleError(
                f"{self.root} is not as it was exported:{text.bullets(faults)}\n"
                "Copy it again, and keep other files outside it."
            )

    def labels(self) -> list[str]:
        """Return the labels of all policies, or only of the one whose folder was opened."""
        with explain_damage(self.root):
            if (found := self.read_json(MARKER)["format"]) not in FORMATS:
                raise BundleError(
                    f"{self.root} is in format {found}, and this latentcache reads up to "
                    f"{FORMATS[-1]}. Upgrade it to a newer release."
                )
            labels = [row["label"] for row in self.read_json(MANIFEST)]
            for label in labels:
                self.path(label)  # This raises if the label leads out of the bundle.
        return [text.resolve(self._label, labels, "policy")] if self._label else labels

    def path(self, name: str) -> Path:
        """Return the path of a file in the bundle. Raises if `name` leads out of the bundle."""
        return path_inside(self.root, name)

    def read_json(self, name: str) -> Any:
        with explain_damage(self.root / name):
            return json.loads(self.path(name).read_bytes())

    def version_changes(self) -> list[str]:
        """Return a line for each library whose version has changed since the export."""
        then = self.read_json(MARKER)["versions"]
        now = library_versions(then)
        changed = (name for name in then if now.get(name) != then[name])
        return [f"{name} {then[name]} then, {now.get(name, 'none')} now" for name in changed]

    def install_command(self, module: str) -> str | None:
        """Return the command that installs a top-level module as it was at the export, if known."""
        marker = self.read_json(MARKER)
        versions, packages = marker["versions"], marker.get("packages", {}).get(module, [module])
        # A suffix such as "+cu126" names a build for the exporting machine.
        pins = [f"{n}=={versions[n].partition('+')[0]}" for n in packages if n in versions]
        return f"pip install {' '.join(pins)}" if pins else None


def is_bundle(folder: Path) -> bool:
    return (folder / CHECKSUMS).is_file() and (folder / MARKER).is_file()


def backup_path(out: Path) -> Path:
    """Return where an old bundle is kept while a new one replaces it in two renames."""
    return out.with_name(f".{out.name}.previous")


def library_versions(names: Iterable[str]) -> dict[str, str]:
    """Return the versions of Python, of latentcache, and of those `names` that are installed."""
    found = {"python": platform.python_version(), "latentcache": latentcache.__version__}
    for name in sorted(set(names) - found.keys()):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def write_json(file: Path, value: object) -> None:
    file.write_text(json.dumps(value, indent=1) + "\n")


@contextmanager
def explain_damage(path: Path) -> Iterator[None]:
    """Turn the exceptions that a damaged file causes into a `BundleError` that names `path`."""
    try:
        yield
    except (OSError, ValueError, KeyError, IndexError, TypeError, AttributeError) as error:
        if isinstance(error, latentcache.LatentCacheError):
            raise
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise BundleError(f"Cannot read {path}: {fault}. Copy or export it again.") from error
