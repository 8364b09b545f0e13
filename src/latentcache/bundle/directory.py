"""A bundle's folder. One policy or a comparison set, it has the same layout."""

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
from latentcache.bundle import checksums
from latentcache.errors import BundleError

FORMAT = 1
MARKER, MANIFEST, RUNTIME = "bundle.json", "manifest.json", "runtime"
CONTRACT, PROVENANCE, CARD = "contract.json", "provenance.json", "card.yaml"
WEIGHTS, STATISTICS = "policy.safetensors", "statistics.safetensors"
RECORDING = "recording.safetensors"


class Bundle:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """`path` is the bundle's folder, or that of one of its policies."""
        given = absolute(path).resolve()
        is_policy = not is_bundle(given) and is_bundle(given.parent) and given.is_dir()
        self.root, self._chosen = (given.parent, given.name) if is_policy else (given, "")
        if not (self.root / checksums.SUMS).is_file():
            aside = previous_of(given)
            cause = (
                f"{given} has no {checksums.SUMS}, so it is no whole bundle. Name one, or copy it"
            )
            if is_bundle(aside):
                cause = f"An export to {given} was cut off. Rename {aside} back to it, or export"
            raise BundleError(f"{cause} again.")

    def require_intact(self) -> None:
        with explain_damage(self.root):
            faults = checksums.audit(self.root).faults()
        if faults:
            raise BundleError(
                f"{self.root} is not as it was exported:{text.bullets(faults)}\n"
                "Copy it again, and keep other files outside it."
            )

    def labels(self) -> list[str]:
        """Of all policies, or of the one whose folder was named."""
        with explain_damage(self.root):
            if (found := self.read(MARKER)["format"]) != FORMAT:
                raise BundleError(
                    f"{self.root} is in format {found}, and this latentcache reads {FORMAT}. "
                    "Upgrade it to a newer release."
                )
            labels = [row["label"] for row in self.read(MANIFEST)]
            for label in labels:
                self.path(label)
        return [text.resolve(self._chosen, labels, "policy")] if self._chosen else labels

    def path(self, name: str) -> Path:
        return checksums.inside(self.root, name)

    def read(self, name: str) -> Any:
        with explain_damage(self.root / name):
            return json.loads(self.path(name).read_bytes())

    def version_changes(self) -> list[str]:
        then = self.read(MARKER)["versions"]
        now = library_versions(then)
        return [
            f"{name} {version} then, {now.get(name, 'none')} now"
            for name, version in then.items()
            if now.get(name) != version
        ]


def is_bundle(folder: Path) -> bool:
    return (folder / checksums.SUMS).is_file() and (folder / MARKER).is_file()


def previous_of(out: Path) -> Path:
    """Where a bundle waits while it is replaced, if the two cannot change places in one step."""
    return out.with_name(f".{out.name}.previous")


def library_versions(names: Iterable[str]) -> dict[str, str]:
    found = {"python": platform.python_version(), "latentcache": latentcache.__version__}
    for name in sorted(set(names) - found.keys()):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def write_json(file: Path, value: object) -> None:
    file.write_text(json.dumps(value, indent=1) + "\n")


@contextmanager
def explain_damage(place: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, IndexError, TypeError, AttributeError) as error:
        if isinstance(error, latentcache.LatentCacheError):
            raise
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise BundleError(f"Cannot read {place}: {fault}. Copy or export it again.") from error
