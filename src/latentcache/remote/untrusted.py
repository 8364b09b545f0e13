"""Checks the manifest, the tables and the shards' headers of a cache that a stranger has made.

Checksums find only accidents, since whoever makes a file can make its checksum too. These checks
make sure that every value has the type and the range that the readers rely on, that no name leads
out of a folder, and that the manifest names no path on this machine.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from latentcache._util import limits, text
from latentcache._util.types import Array
from latentcache.encoders.recipes import recipe_differences
from latentcache.errors import CacheError
from latentcache.remote import manifest_schema
from latentcache.remote.manifest_schema import require_shape
from latentcache.remote.privacy import scrub_manifest
from latentcache.store import shards, tensorfile
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import FORMAT, Manifest, Shard, Stream
from latentcache.store.manifest_checks import passes_checksum
from latentcache.store.tables import Table, label_lines, unpack_json
from latentcache.store.tensorfile import TensorFile

MANIFEST_BYTES = 64 * 10**6
TABLE_BYTES = limits.LISTING_BYTES
_HEADER_BYTES = limits.DESCRIPTION_BYTES

_Columns = dict[str, tuple[str, tuple[int, ...]]]
"""The type of each column of a table, and the shape of one line."""
_NUMBER, _DIGEST, _UID = ("int64", ()), ("uint8", (16,)), ("uint64", ())
_BLOCKS: _Columns = dict.fromkeys(["start", "rows", "nonfinite"], _NUMBER)
_BLOCKS |= {"input": _DIGEST, "checksum": _DIGEST}
_INDEX: _Columns = {"episode": _UID, "shard": _NUMBER, **_BLOCKS}
_EPISODES: _Columns = {"uid": _UID, "departed": ("bool", ()), "content": _DIGEST}
_EPISODES |= dict.fromkeys(["number", "length", "tasks"], _NUMBER)
_FRAME = range(limits.FRAMES + 1)
_LABELS = {"labels": dict, "metadata": [str], "pictures": object}


def parse_manifest(content: bytes, version: int, url: str) -> Manifest:
    """Check and parse the manifest of a version at `url`, or raise `CacheError`.

    The result names no place on this machine, even if the file did, and is marked as foreign.
    """
    with _refusing(url, "its manifest"):
        has_checksum = passes_checksum(content)
        data = _parse_json(content)
        require_shape(data, {"format": int}, "")
        if data["format"] > FORMAT:
            raise CacheError(
                f"{url} has cache format {data['format']}, and this latentcache reads formats up "
                f"to {FORMAT}. Upgrade latentcache to a newer release."
            )
        manifest = manifest_schema.parse(data)
        if not has_checksum:  # latentcache 0.1 wrote none, and this finds damage without one.
            Manifest.parse(content)
        if manifest.version != version:
            raise ValueError(f"version {version} has the manifest of version {manifest.version}")
    return scrub_manifest(manifest)


def require_size(nbytes: int, most: int, url: str, part: str) -> None:
    """Raise `CacheError` if a file at `url` is too large to be read into memory."""
    with _refusing(url, part):
        limits.require_bytes(nbytes, most)


def keep_locations(pulled: Manifest, local: Manifest) -> Manifest:
    """Return `pulled` with the places where `local` found the user's dataset and encoders.

    An encoder's place is kept only if its recipe and its lineages are still the same.
    """
    source, encoders = pulled.source, dict(pulled.encoders)
    if not local.has_foreign_source:
        # A stranger's options must not pass for the user's own.
        own = ("path", "relative", "args", "hub")
        source = {key: value for key, value in source.items() if key not in own}
        source |= {key: local.source[key] for key in own if key in local.source}
    shared = pulled.streams.keys() & local.streams.keys()
    changed = {n for n in shared if pulled.streams[n].lineage != local.streams[n].lineage}
    for name in encoders.keys() & local.encoders.keys():
        entry = local.encoders[name]
        is_same = not any(pulled.streams[stream].encoder == name for stream in changed)
        if is_same and not (
            entry.is_foreign or recipe_differences(encoders[name].recipe, entry.recipe)
        ):
            encoders[name] = entry
    streams = pulled.streams | {
        name: replace(pulled.streams[name], reads=local.streams[name].reads)
        for name in shared - changed
    }
    return replace(pulled, source=source, encoders=encoders, streams=streams)


def check_tables(folder: CacheDir, manifest: Manifest, url: str) -> None:
    """Raise `CacheError` unless the tables fit the format and a manifest from `parse_manifest`.

    The tables are in `folder`, and the caller has compared them with their digests.
    """
    with _refusing(url, "its episode table"):
        episodes = _read_table(folder.table_path(manifest.episodes))
        _check_episodes(episodes)
    with _refusing(url, "its table of unselected episodes"):
        require_shape(
            _json_column(_read_table(folder.table_path(manifest.unselected)), "names"), [str], ""
        )
    for name, stream in manifest.streams.items():
        with _refusing(url, f"the index of {text.quote(name)}"):
            _check_index(_read_table(folder.table_path(stream.index)), stream, episodes)
        if stream.canary:
            with _refusing(url, f"the canary of {text.quote(name)}"):
                outputs = set(
                    map(shards.tensor_name, _read_table(folder.table_path(stream.canary)))
                )
                if not outputs.issuperset(stream.keys(name).values()):
                    raise ValueError("it lacks one of the encoder's outputs")


def check_shard(path: Path, stream: Stream, shard: Shard, url: str) -> None:
    """Raise `CacheError` unless a shard's header and receipt fit the manifest. No row is read."""
    with _refusing(url, f"its shard {shard.digest}"):
        file = _open(path)
        for name, spec in stream.tensors.items():
            if file.specs.get(name) != (spec.dtype, (shard.rows, *spec.shape)):
                raise ValueError("its tensors are not those in the manifest")
        usual = shards.tensor_offsets(stream.lineage, stream.tensors, shard.rows)
        if not usual.items() <= file.offsets.items():
            raise ValueError("its tensors are not where latentcache writes them")
        names = {name: f"receipt/{name}" for name in _BLOCKS}
        receipt = {name: file.read(full) for name, full in names.items() if full in file.specs}
        _require_columns(receipt, _BLOCKS)
        _check_blocks(receipt, np.array(shard.rows))


@contextmanager
def _refusing(url: str, part: str) -> Iterator[None]:
    """Turn a `ValueError`, whose message is a clause about `part`, into a `CacheError`."""
    try:
        yield
    except (ValueError, RecursionError, OverflowError) as error:
        cause = limits.too_deep() if isinstance(error, RecursionError) else error
        raise CacheError(
            f"{url} is refused, because of {part}: {text.one_line(str(cause))}. Ask its owner "
            "to run `latentcache verify`, and to push it again with --replace."
        ) from error


def _parse_json(content: bytes | str) -> Any:
    def branches(node: Any) -> Any:
        return node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()

    limits.require_shallow(data := json.loads(content), branches)
    return data


def _open(path: Path) -> TensorFile:
    """Open a file whose header is small, and whose tensors take no more memory than the file."""
    with path.open("rb") as opened:
        limits.require_bytes(int.from_bytes(opened.read(8), "little"), _HEADER_BYTES, "its header")
    file = TensorFile(path)
    require_shape([list(shape) for _, shape in file.specs.values()], [[range(2**48)]], "a shape")
    if sum(tensorfile.nbytes(*spec) for spec in file.specs.values()) > path.stat().st_size:
        raise ValueError("its tensors overlap")
    return file


def _read_table(path: Path) -> Table:
    file = _open(path)
    return {name: file.read(name) for name in file.specs}


def _require_columns(table: Table, columns: _Columns) -> None:
    """Raise `ValueError` unless a table has these columns, all with the same number of lines."""
    lines = None
    for name, (dtype, shape) in columns.items():
        column = table.get(name)
        if column is None or not column.ndim:
            raise ValueError(f"it has no column {name}")
        lines = len(column) if lines is None else lines
        if (column.dtype.name, column.shape) != (dtype, (lines, *shape)):
            raise ValueError(f"its column {name} has the wrong type or shape")


def _json_column(table: Table, name: str) -> Any:
    _require_columns(table, {name: ("uint8", ())})
    return unpack_json(table[name])


def _require_range(values: Array, low: Array | int, high: Array | int, what: str) -> None:
    if ((values < low) | (values > high)).any():
        raise ValueError(f"{what} is out of range")


def _check_episodes(table: Table) -> None:
    _require_columns(table, _EPISODES | ({"copy_of": _UID} if "copy_of" in table else {}))
    count, lengths = len(table["uid"]), table["length"]
    limits.require_count(count, limits.EPISODES, "episodes")
    limits.require_count(int(lengths.max(initial=0)), limits.FRAMES, "frames in an episode")
    _require_range(lengths, 0, limits.FRAMES, "a length")
    limits.require_count(int(lengths.sum()), limits.ROWS, "frames")
    if len(np.unique(table["uid"])) < count or (table["number"][1:] <= table["number"][:-1]).any():
        raise ValueError("its episodes are repeated or out of order")
    task_lists = _json_column(table, "task_lists")
    require_shape(task_lists, [[(_FRAME, str)]], "task_lists")
    _require_range(table["tasks"], 0, len(task_lists) - 1, "an episode's task list")
    shapes: dict[str, object] = {"segments": [(_FRAME, _FRAME, str)], "splits": [str]}
    shapes = {name: shape for name, shape in shapes.items() if name in table}
    for name, shape in (shapes | {"names": manifest_schema.stays_inside}).items():
        require_shape(values := _json_column(table, name), [shape], name)
        if len(values) != count:
            raise ValueError(f"its column {name} has the wrong length")
    if "labels" in table:
        _require_columns(table, {"labels": ("uint8", ())})
        if len(lines := label_lines(table)) != count:
            raise ValueError("its column labels has the wrong length")
        for sample in map(_parse_json, filter(None, lines)):
            require_shape(sample, _LABELS, "labels")
            if sample.keys() != _LABELS.keys():
                raise ValueError("a sample's labels have unknown entries")


def _check_index(index: Table, stream: Stream, episodes: Table) -> None:
    _require_columns(index, _INDEX)
    if (index["episode"][1:] <= index["episode"][:-1]).any():
        raise ValueError("its lines are repeated or out of order")
    _require_range(index["shard"], 0, len(stream.shards) - 1, "a block's shard")
    _check_blocks(index, np.array([s.rows for s in stream.shards], np.int64)[index["shard"]])
    if stream.kind in ("frames", "samples"):
        _, lines, positions = np.intersect1d(index["episode"], episodes["uid"], return_indices=True)
        lengths = episodes["length"][positions]
        fewest = lengths if stream.encoder else lengths - 1
        _require_range(index["rows"][lines], fewest, lengths, "an episode's number of rows")


def _check_blocks(blocks: Table, shard_rows: Array) -> None:
    _require_range(blocks["start"], 0, shard_rows, "a block's first row")
    _require_range(blocks["rows"], 0, shard_rows - blocks["start"], "a block's last row")
    _require_range(blocks["nonfinite"], 0, blocks["rows"], "a block's count of NaN")
