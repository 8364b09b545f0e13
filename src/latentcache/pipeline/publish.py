"""Turns a plan whose tasks are all done into the cache's next version."""

import logging

from latentcache._util.paths import location_of
from latentcache._util.types import Json
from latentcache.pipeline.plan import Plan
from latentcache.sources.hub import undownloaded
from latentcache.store.manifest import SOURCE_DEFAULTS, Manifest
from latentcache.store.parts import BlockCatalog
from latentcache.store.tables import episodes_to_table, pack_json

_log = logging.getLogger(__name__)


def publish(plan: Plan, about: Json) -> Manifest | None:
    """Pack the parts into shards, and write the next version's manifest.

    `about` has those facts about the source that a manifest holds only if they are not the default.
    The result is the new version, the old one if nothing differs, or None if another job has
    published first. A part that is damaged or has vanished raises `FileNotFoundError`.
    """
    diff, binding = plan.diff, plan.binding
    folder, base, source = diff.folder, diff.base, diff.source
    streams = {}
    for name, stream in plan.streams.items():
        inputs = plan.inputs[name]
        if name not in plan.catalogs and inputs == diff.inputs[name]:
            streams[name] = stream
            continue
        catalog = plan.catalogs.get(name) or BlockCatalog(folder, stream)
        # Another encoder's rows may lie in a lost shard. That encoder's next build restores them.
        inputs = {uid: digest for uid, digest in inputs.items() if digest in catalog}
        if inputs or stream.encoder:
            streams[name] = catalog.publish(inputs)
    in_use = {stream.encoder for stream in streams.values()}
    encoders = {n: entry for n, entry in (base.encoders if base else {}).items() if n in in_use}
    if binding:
        encoders[binding.name] = binding.encoder
    skipped = _skipped(plan)
    accounted = {e.name for e in plan.episodes if not e.departed} | {s["name"] for s in skipped}
    episodes = sorted([*source.episodes, *undownloaded(source.path)], key=lambda e: e.number)
    unselected = [episode.name for episode in episodes if episode.name not in accounted]
    manifest = Manifest(
        source={
            "format": source.format,
            "imported": binding is None,
            "fps": source.fps,
            **location_of(source.path, folder.path),
            **{name: value for name, value in about.items() if value != SOURCE_DEFAULTS[name]},
        },
        episodes=folder.write_table(episodes_to_table(plan.episodes)),
        encoders=encoders,
        streams=streams,
        skipped=skipped,
        unselected=folder.write_table({"names": pack_json(unselected)}),
    )
    latest = base if manifest == base else folder.publish(manifest, base)
    if latest:
        _log.info("%s version %d.", "Kept" if latest is base else "Published", latest.version)
        for name, catalog in plan.catalogs.items():
            catalog.clear(plan.inputs[name].values())
    return latest


def _skipped(plan: Plan) -> list[Json]:
    """List this build's bad episodes, and those skipped earlier that it has not tried again."""
    diff = plan.diff
    encoder = plan.binding.name if plan.binding else None
    numbers = {episode.name: episode.number for episode in diff.source.episodes}
    skips = [
        {**skip, "episode": numbers[skip["name"]]}
        for skip in (diff.base.skipped if diff.base else [])
        if skip["name"] in numbers
        and not (skip["encoder"] == encoder and numbers[skip["name"]] in diff.selected)
    ]
    for number, problems in plan.bad.items():
        name, reason = diff.scanner.scans[number].episode.name, "; ".join(map(str, problems))
        skip = {"episode": number, "name": name, "encoder": encoder, "reason": reason}
        skips.append(skip | {"inputs": diff.skip_inputs(number)})
    return sorted(skips, key=lambda skip: (skip["episode"], skip["encoder"] or ""))
