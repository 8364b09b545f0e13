"""Finds and verifies the encoders that a policy needs, and copies each into the bundle once."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from latentcache._util import text
from latentcache._util.paths import find_location
from latentcache._util.types import Json
from latentcache.bundle.encoders import store_encoder
from latentcache.bundle.save.describe import TrainingData
from latentcache.bundle.save.options import SaveOptions
from latentcache.encoders.factories import has_run
from latentcache.errors import UsageError
from latentcache.pipeline.identity import load_verified_encoder
from latentcache.scan.location import source_path
from latentcache.store.snapshot import Snapshot

_log = logging.getLogger(__name__)


class EncoderStore:
    """The encoders of the bundle at `root`. Those that they import are added to `libraries`."""

    def __init__(self, root: Path, scratch: Path, libraries: set[str]) -> None:
        self._root, self._scratch, self._libraries = root, scratch, libraries
        self._entries: dict[tuple[Path, str, str], Json] = {}

    def add_all(self, data: TrainingData, options: SaveOptions) -> dict[str, Json]:
        """Add each encoder that the policy uses, and return `Contract.encoders`."""
        names = sorted({key.encoder for key in data.keys.values() if key.encoder})
        moved = _by_encoder("encoder", options.encoder, names)
        builds = _by_encoder("encoder_build", options.encoder_build, names)
        args = options.encoder_args
        if len(names) == 1 and not isinstance(args.get(names[0]), Mapping):
            args = {names[0]: args}
        args = _by_encoder("encoder_args", args, names)
        return {
            n: self._add(data.snapshot, n, moved.get(n), args.get(n), builds.get(n), options)
            for n in names
        }

    def _add(
        self,
        snapshot: Snapshot,
        name: str,
        moved: Any,
        args: Json | None,
        build: str | None,
        options: SaveOptions,
    ) -> Json:
        """Verify and copy one encoder, unless an earlier policy of the set has done so.

        `moved` says where the encoder is now, or is None to look where the cache recorded it.
        """
        cache, manifest = snapshot.folder, snapshot.manifest
        entry = manifest.encoders[name]
        if (key := (cache.path, name, str(entry))) not in self._entries:
            _log.info("Verifying and copying the encoder %s", name)
            # A factory that this program has itself asked to run needs no further trust.
            file = entry.hint.get("file")
            trusted = options.trust_code or bool(file and has_run(find_location(file, cache.path)))
            loaded = load_verified_encoder(
                cache,
                manifest,
                name,
                encoder=moved,
                args=args,
                device="auto",
                trust_code=trusted,
                source=source_path(cache, manifest, options.source or None),
            )
            self._entries[key] = store_encoder(
                loaded, build, self._root, self._scratch, self._libraries
            )
        return self._entries[key]


def _by_encoder(option: str, given: Any, names: Collection[str]) -> dict[str, Any]:
    """Return an option that is one value, or a dict by the encoders' names, as such a dict."""
    if isinstance(given, Mapping):
        return {text.resolve(name, names, "encoder"): given[name] for name in given}
    if given is not None and len(names) > 1:
        raise UsageError(f"Give {option}= as a dict, by name: {text.listing(names)}.")
    return dict.fromkeys(names, given)
