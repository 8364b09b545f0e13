"""Records the source files of a user's encoder in its `hint`, and tells whether they have changed.

Code is no part of the recipe, because most edits, such as a new comment, change no latent. An edit
only means that stored rows must be encoded again and compared before they are reused.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from latentcache._util.hashing import DigestCache
from latentcache._util.import_graph import SourceFiles
from latentcache._util.paths import find_location, location_of
from latentcache._util.types import Json
from latentcache.errors import UsageError


def imported_files(module: Path | str) -> list[Path]:
    """Return a factory's file, and the user's other files that it imports, directly or not."""
    sources = SourceFiles()
    with suppress(UsageError):  # If this matters, loading the factory gives a better error.
        sources.add(module)
    return sources.paths


def with_files(hint: Json, files: Iterable[Path], cache: Path, digests: DigestCache) -> Json:
    """Return `hint` with those of `files` added to its `code_files` whose content is not there."""
    records = {record["digest"]: record for record in hint.get("code_files", ())}
    for file in sorted(files):
        with suppress(OSError):  # A notebook's cell has no file.
            found = digests.file(file)
            records.setdefault(found, location_of(file, cache) | {"digest": found})
    return hint | {"code_files": list(records.values())}


def edited_files(hint: Json, cache: Path, digests: DigestCache) -> list[Path]:
    """Return the recorded source files that still exist, but have other content."""
    files = ((find_location(record, cache), record["digest"]) for record in _records(hint))
    return [file for file, recorded in files if file.is_file() and digests.file(file) != recorded]


def has_other_code(recorded: Json, present: Json) -> bool:
    """Return whether two hints show that an encoder's code has changed."""
    known = {record["digest"] for record in _records(recorded)}
    unknown = [record for record in _records(present) if record["digest"] not in known]
    if "factory" not in present:
        # Any script may pass the same object, so only an edit of a recorded file is evidence.
        names = {Path(record["path"]).name for record in _records(recorded)}
        return any(Path(record["path"]).name in names for record in unknown)
    if recorded.get("factory") != present["factory"]:
        return True
    return (
        bool(unknown) if "code_files" in recorded else recorded.get("code") != present.get("code")
    )


def has_unrecorded_code(recorded: Json, present: Json) -> bool:
    """Return whether a factory runs files of which the hint `recorded` says nothing."""
    is_incomplete = "factory" in present and "code_files" not in recorded
    return is_incomplete and len(_records(present)) > len(_records(recorded))


def _records(hint: Json) -> list[Json]:
    """Return the recorded files. latentcache 0.1 recorded only the factory's own."""
    own = [hint["file"] | {"digest": hint["code"]}] if "code" in hint else []
    return list(hint.get("code_files", own))
