"""Warns where training starts if a cache is out of date. It writes nothing, and never raises.

`status` answers the same question in full. This takes a fraction of a second while nothing has
changed, and leaves unexamined whatever would take long.
"""

import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from latentcache._util import text
from latentcache._util.paths import find_location
from latentcache._util.types import Array
from latentcache.errors import warn
from latentcache.pipeline.update_commands import update_commands
from latentcache.scan.encoder_files import quick_encoder_changes
from latentcache.scan.freshness import SourceChanges, describe_departed, describe_stale_encoder
from latentcache.scan.quick_diff import quick_source_changes
from latentcache.store.snapshot import Snapshot

_log = logging.getLogger(__name__)
_checked: weakref.WeakSet[Snapshot] = weakref.WeakSet()


def warn_if_stale(snapshot: Snapshot, positions: Array) -> None:
    """Warn if a version's source or encoders have changed, or if these episodes left the source.

    The files are examined only in the first call for a snapshot, and never without `verify`.
    """
    message = None
    with _ignoring_failure("The cache"):
        message = _find_staleness(snapshot, positions)
    if message:
        warn(text.printable(message))


def _find_staleness(snapshot: Snapshot, positions: Array) -> str | None:
    """Return the warning, or None if nothing is known to be out of date."""
    folder, manifest = snapshot.folder, snapshot.manifest
    source = find_location(manifest.source, folder.path)
    changes, replaced = SourceChanges(), {}
    if snapshot.verify and snapshot not in _checked:
        _checked.add(snapshot)
        with _ignoring_failure("The source"):
            changes = quick_source_changes(snapshot, source) if source.exists() else changes
        for name, entry in manifest.encoders.items():
            with _ignoring_failure(f"The encoder of {name}"):
                if differences := quick_encoder_changes(folder, name, entry):
                    replaced[name] = describe_stale_encoder(name, differences)
    is_latest = folder.newest_number() == manifest.version
    departed = describe_departed(snapshot, positions)
    # An earlier version lacks later episodes by design.
    lines = [*changes.stale, *(changes.gained if is_latest else ()), *replaced.values(), *departed]
    if not lines:
        return None

    remedy = (
        f"Version {manifest.version} is not the latest. Open the cache again, without `version`."
    )
    if is_latest:
        commands = update_commands(
            snapshot,
            source,
            stale=manifest.encoders if changes.needs_encoding else (),
            replaced=replaced,
            prune=bool(changes.gone or departed),
            episodes=changes.episodes,
        )
        remedy = f"To bring it up to date, run:{text.bullets(commands)}"
    if changes.is_partial:
        lines.append("More may have changed. `latentcache status` reads all of the source.")
    return f"{folder.path} is out of date:{text.bullets(lines)}\n{remedy}"


@contextmanager
def _ignoring_failure(what: str) -> Iterator[None]:
    """Log any error, since training needs neither the source nor the encoder."""
    try:
        yield
    except Exception as error:
        _log.info("%s could not be checked for changes: %s", what, text.first_line(error))
