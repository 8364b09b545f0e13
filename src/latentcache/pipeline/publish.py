"""Turning a plan whose work is done into the cache's next version."""

from collections.abc import Mapping, Sequence

from latentcache._util.paths import location_of
from latentcache._util.types import Json
from latentcache.pipeline.plan import Plan
from latentcache.scan.scanner import Problem
from latentcache.sources.hub import unfetched
from latentcache.store.manifest import SOURCE_DEFAULTS, Manifest
from latentcache.store.parts import BlockCatalog
from latentcache.store.tables import episodes_to_table, pack_json


def publish(plan: Plan, bad: Mapping[int, Sequence[Problem]], about: Json) -> Manifest | None:
    """Return the new version, the base if nothing differs, or None if the race was lost.

    `about` has the entries of the source that a manifest holds only where they are unusual.
    """
    diff, binding = plan.diff, plan.binding
    folder, base, source = diff.folder, diff.base, diff.source
    streams = {}
    for name, stream in plan.streams.items():
        inputs = plan.inputs[name]
        if name not in plan.stocks and inputs == diff.inputs[name]:
            streams[name] = stream
            continue
        stock = plan.stocks.get(name) or BlockCatalog(folder, stream)
        # Another encoder's rows may lie in a lost shard. Its own next build makes them again.
        inputs = {uid: digest for uid, digest in inputs.items() if digest in stock}
        if inputs or stream.encoder:
            streams[name] = stock.publish(inputs)
    in_use = {stream.encoder for stream in streams.values()}
    encoders = {n: entry for n, entry in (base.encoders if base else {}).items() if n in in_use}
    if binding:
        encoders[binding.name] = binding.encoder
    skipped = _skips(plan, bad)
    accounted = {e.name for e in plan.episodes if not e.departed} | {s["name"] for s in skipped}
    every = sorted([*source.episodes, *unfetched(source.path)], key=lambda episode: episode.number)
    unselected = [episode.name for episode in every if episode.name not in accounted]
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
        for name, stock in plan.stocks.items():
            stock.clear(plan.inputs[name].values())
    return latest


def _skips(plan: Plan, bad: Mapping[int, Sequence[Problem]]) -> list[Json]:
    diff = plan.diff
    encoder = plan.binding.name if plan.binding else None
    numbers = {episode.name: episode.number for episode in diff.source.episodes}
    skips = [
        {**skip, "episode": numbers[skip["name"]]}
        for skip in (diff.base.skipped if diff.base else [])
        if skip["name"] in numbers
        and not (skip["encoder"] == encoder and numbers[skip["name"]] in diff.selected)
    ]
    for number, problems in bad.items():
        name, reason = diff.scanner.found[number].episode.name, "; ".join(map(str, problems))
        skips.append({"episode": number, "name": name, "encoder": encoder, "reason": reason})
    return sorted(skips, key=lambda skip: (skip["episode"], skip["encoder"] or ""))
