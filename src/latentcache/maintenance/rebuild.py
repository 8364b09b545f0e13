"""Builds a version anew from the source and the intact shards, if it cannot be restored.

That happens if a manifest or a table is damaged and has no spare, as in a cache that latentcache
0.1 wrote. The source gives each episode's input digests, and the shards' receipts say where the
blocks with those digests are. No encoder runs.
"""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache.errors import CacheError, SourceError, warn
from latentcache.maintenance.restore import damaged_tables, newest_intact_index
from latentcache.maintenance.salvage import data_files, salvage_shard
from latentcache.pipeline.plan import Binding, Plan
from latentcache.pipeline.planner import make_plan
from latentcache.scan.diff import SourceDiff, diff_source
from latentcache.scan.location import SourceLike, reopen, source_path
from latentcache.scan.scanner import EpisodeScan
from latentcache.store import atomic
from latentcache.store.atomic import DATA_SUFFIX
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import EncoderEntry, Manifest, Shard, Stream
from latentcache.store.parts import BlockCatalog
from latentcache.store.tables import episodes_to_table, pack_json
from latentcache.store.tensorfile import TensorFile


def needs_rebuild(folder: CacheDir) -> bool:
    """Return whether the newest manifest is damaged, or any table of it other than a canary."""
    manifest = next(folder.readable_manifests(), None)
    if manifest is None or manifest.version != folder.newest_number():
        return True
    return bool(damaged_tables(folder, manifest) - {s.canary for s in manifest.streams.values()})


def rebuild_version(folder: CacheDir, source: SourceLike | None, *, progress: bool) -> str:
    """Give the cache a newest version with intact tables, and return a line that says so.

    The newest readable manifest supplies the streams and the encoders' recipes.
    """
    newest = folder.newest_number()
    known = next(folder.readable_manifests(), None) or _unpublish(folder)
    if not (path := source_path(folder, known, source)).exists():
        raise _cannot_rebuild(folder, f"it is no longer at {path}")
    base = replace(_with_intact_tables(folder, known), version=newest)
    with closing((opened := reopen(known, path)).source) as dataset:
        digests, episodes = DigestCache(folder.read_note("digests")), dataset.episodes
        diff = diff_source(folder, base, dataset, digests, selected=episodes, progress=progress)
        plan = _plan(diff, dict(opened.stats))
        manifest = _describe(plan, base)
    if known.version == newest and not needs_rebuild(folder):
        return f"Restored the tables of version {newest} from the source."
    _salvage_other_lineages(folder)
    if not (published := folder.publish(manifest, base)):
        raise CacheError(f"Another job has just published to {folder.path}. Repair it again.")
    for name, catalog in plan.catalogs.items():
        catalog.clear(plan.inputs[name].values())
    warn(
        f"Version {newest} could not be restored exactly, so version {published.version} has the "
        f"encoders of version {known.version}, and whichever of their rows are intact and match "
        "the source. Run your `encode` commands again to add anything that it lacks. They reuse "
        "every intact row."
    )
    episodes_text = text.count(len(plan.episodes), known.unit)
    return f"Rebuilt version {newest} as version {published.version}, with {episodes_text}."


def _with_intact_tables(folder: CacheDir, known: Manifest) -> Manifest:
    """Replace each damaged table with an earlier version's, or else with an empty one."""
    versions = list(folder.readable_manifests())

    def newest_intact(digests: list[str]) -> str | None:
        return next((each for each in digests if atomic.is_intact(folder.table_path(each))), None)

    episodes = newest_intact([version.episodes for version in versions])
    return replace(
        known,
        episodes=episodes or folder.write_table(episodes_to_table([])),
        unselected=newest_intact([version.unselected for version in versions]) or "",
        streams={
            name: replace(stream, index=newest_intact_index(folder, name, stream))
            for name, stream in known.streams.items()
        },
    )


def _plan(diff: SourceDiff, stats: dict[str, object]) -> Plan:
    """Plan a version of those episodes that the cache knows, or has intact blocks for."""
    folder = diff.folder
    diff.streams = {name: _with_all_shards(folder, s) for name, s in diff.streams.items()}
    catalogs = [(stream, BlockCatalog(folder, stream)) for stream in diff.streams.values()]

    def has_blocks(scan: EpisodeScan) -> bool:
        latents = [scan.input_digest(s) in blocks for s, blocks in catalogs if s.camera]
        columns = [scan.input_digest(s) in blocks for s, blocks in catalogs if not s.encoder]
        return any(latents) if latents else all(columns)

    readable = {number: scan for number, scan in diff.scanner.scans.items() if scan.content}
    diff.selected = {number for number, scan in readable.items() if has_blocks(scan)}
    if not diff.selected:
        raise _cannot_rebuild(folder, f"{diff.source.path} has none of the cache's episodes")
    # The planner fills in the streams of one encoder, so all encoders pass for one.
    encoded = {name: stream for name, stream in diff.streams.items() if stream.encoder}
    binding = Binding("", EncoderEntry(recipe={}, hint={}), encoded, [], [])
    return make_plan(diff, binding, {}, stats, prune=False)


def _with_all_shards(folder: CacheDir, stream: Stream) -> Stream:
    """Give a stream all intact shards of its lineage. Blocks of the others are saved as parts."""
    intact, own = [], set(folder.shard_paths(stream))
    # Of two shards with the same block, the later one is used.
    for path in sorted(data_files(folder.shards / stream.lineage), key=own.__contains__):
        if atomic.is_intact(path):
            _, shape = TensorFile(path).specs[next(iter(stream.tensors))]
            intact.append(Shard(digest=path.stem, nbytes=path.stat().st_size, rows=shape[0]))
        else:
            salvage_shard(folder, path)
    return replace(stream, index="", shards=tuple(intact))


def _describe(plan: Plan, base: Manifest) -> Manifest:
    """Write the tables for those of a plan's blocks that exist, and return their manifest."""
    folder, streams = plan.diff.folder, {}
    for name, catalog in plan.catalogs.items():
        inputs = {uid: digest for uid, digest in plan.inputs[name].items() if digest in catalog}
        if inputs or plan.streams[name].encoder:
            streams[name] = catalog.publish(inputs)
    present = {episode.name for episode in plan.episodes if not episode.departed}
    skipped = [skip for skip in base.skipped if skip["name"] not in present]
    if base.unselected:
        names = folder.unselected_names(base)
    else:
        names = [episode.name for episode in plan.diff.source.episodes]
    accounted = present | {skip["name"] for skip in skipped}
    return replace(
        base,
        episodes=folder.write_table(episodes_to_table(plan.episodes)),
        streams=streams,
        skipped=skipped,
        unselected=folder.write_table(
            {"names": pack_json([n for n in names if n not in accounted])}
        ),
    )


def _salvage_other_lineages(folder: CacheDir) -> None:
    """Save as parts the rows whose recipe no readable manifest records, for `encode` to reuse."""
    known = {
        lineage for manifest in folder.readable_manifests() for lineage, _ in manifest.shards()
    }
    for path in folder.shards.glob(f"*/*{DATA_SUFFIX}"):
        if path.parent.name not in known:
            salvage_shard(folder, path)


def _unpublish(folder: CacheDir) -> NoReturn:
    """Turn a cache without a readable manifest into the finished work of an interrupted job."""
    _salvage_other_lineages(folder)
    for path in map(folder.version_path, folder.version_numbers()):
        path.replace(path.with_suffix(".damaged"))
    for version in folder.spare_numbers():
        folder.spare_path(version).unlink()
    raise CacheError(
        f"{folder.path} has no intact manifest, and only a manifest records the encoders' "
        "recipes. The intact rows have been recovered. Run the `latentcache encode` commands that "
        "made the cache: they publish those rows, and do not encode them again."
    )


def _cannot_rebuild(folder: CacheDir, reason: str) -> SourceError:
    newest = folder.newest_number()
    files = filter(Path.exists, [folder.version_path(newest), folder.spare_path(newest)])
    go_back = f" To go back to the version before it, delete {' and '.join(map(str, files))}."
    return SourceError(
        f"Version {newest} of {folder.path} can only be rebuilt from its source, and {reason}. Say "
        "where the source is with --source, or copy the cache again."
        + (go_back if folder.version_numbers()[0] < newest else "")
    )
