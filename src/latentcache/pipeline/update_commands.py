"""Writes the commands that bring a cache up to date, from nothing but what the cache records."""

import shlex
from collections.abc import Collection, Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from latentcache._util import text
from latentcache.encoders.checkpoint import Checkpoint
from latentcache.encoders.settings import RecipeOptions, Settings, Size
from latentcache.encoders.spec import EncoderSpec
from latentcache.pipeline.options import EncodeOptions
from latentcache.pipeline.request import Request
from latentcache.scan.selection import Selection
from latentcache.store.manifest import Manifest
from latentcache.store.snapshot import Snapshot


def update_commands(
    snapshot: Snapshot,
    source: Path,
    *,
    stale: Collection[str] = (),
    replaced: Collection[str] = (),
    prune: bool = False,
    episodes: Iterable[int] = (),
) -> list[str]:
    """Return the commands to run, in order. Where none can be written, a phrase says what to run.

    Args:
        snapshot: The version that is out of date.
        source: The dataset's present path.
        stale: The encoders that have to run again.
        replaced: The encoders whose files have changed. Their heads have to run again too.
        prune: Whether episodes have left the source.
        episodes: The numbers of episodes that the cache is to hold, besides those that it has.
    """
    manifest, cache = snapshot.manifest, str(snapshot.folder.path)
    shared = EncodeOptions(skip_bad=bool(manifest.skipped), prune=prune)
    if manifest.source["imported"]:
        words = ["latentcache", "import", str(source), cache, "--format", manifest.source["format"]]
        return [shlex.join([*words, *shared.flags(runtime=False)])]
    if snapshot.folder.unselected_names(manifest):
        numbers = {*snapshot.numbers[~snapshot.table["departed"]].tolist(), *episodes}
        shared = replace(shared, episodes=_write_ranges(numbers))
    ancestors = _ancestors(manifest)
    names = sorted(manifest.encoders, key=lambda name: len(ancestors[name]))
    chosen = [n for n in names if n in stale or (ancestors[n] | {n}).intersection(replaced)]
    # Any one encoder's command prunes, and copies the columns.
    options = {name: replace(shared, replace=name in replaced) for name in chosen or names[:1]}
    return list(dict.fromkeys(_command(snapshot, source, *each) for each in options.items()))


def _command(snapshot: Snapshot, source: Path, name: str, options: EncodeOptions) -> str:
    manifest, cache = snapshot.manifest, snapshot.folder.path
    hint, changes = (
        manifest.encoders[name].hint,
        {"replace": options.replace, "prune": options.prune},
    )
    if command := hint.get("command"):
        words = ["latentcache", command, "--cache", str(cache), *text.flags(changes)]
        return f"{shlex.join(words)}  # with the other flags of the run that made {name}"
    spec = EncoderSpec.from_location(hint, cache, fetch=False)
    if spec is None and hint.get("hub_name"):  # The command downloads it.
        spec = EncoderSpec(checkpoint=Checkpoint(Path()), hub_name=hint["hub_name"])
    if spec is None and manifest.encoders[name].is_foreign:
        return f"`latentcache encode` with your own copy of the encoder, and --as {name}"
    if spec is None and "object" in hint:
        keywords = "".join(f", with {key}=True" for key, value in changes.items() if value)
        return f"the lc.encode call that made {name}{keywords}"
    if spec is None:
        flags = "".join(f", with {flag}" for flag in text.flags(changes))
        return f"the `latentcache encode` command that made {name}{flags}"
    options = replace(options, args=spec.portable_args(), **_recorded_options(manifest, name))
    request = Request(name, spec, Selection(), options)
    # The cache remembers the source's arguments, so the command needs none.
    words_and_gap = request.command(manifest.about("hub") or str(source), {})
    return shlex.join(str(cache) if word is None else word for word in words_and_gap)


def _recorded_options(manifest: Manifest, name: str) -> dict[str, Any]:
    """Return the options of `encode` that give an encoder's recipe and streams."""
    settings = Settings.from_recipe(manifest.encoders[name].recipe)
    streams = [s for s in manifest.streams.values() if s.encoder == name and not s.parent]
    sizes: dict[str, Size] = {"": settings.size} if settings.size else {}
    sizes |= {s.input: (size[0], size[1]) for s in streams if (size := s.reads.get("size"))}
    options = {field.name: getattr(settings, field.name) for field in fields(RecipeOptions)}
    return options | {
        "kind": None if settings.kind == "frames" else settings.kind,
        "size": sizes,
        "interpolation": settings.interpolation if sizes else None,
        "cameras": None
        if settings.tile
        else [stream.camera for stream in streams if stream.camera],
    }


def _ancestors(manifest: Manifest) -> dict[str, set[str]]:
    """Return the encoders on whose latents each encoder runs, which only a head has."""
    found: dict[str, set[str]] = {name: set() for name in manifest.encoders}
    for stream in manifest.streams.values():
        if stream.encoder:
            found[stream.encoder] |= {name.partition("/")[0] for name in stream.ancestors}
    return found


def _write_ranges(numbers: set[int]) -> str:
    """Write numbers for `--episodes` as ranges, which unlike single numbers need not exist."""
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    stops = sorted(number + 1 for number in numbers if number + 1 not in numbers)
    return str(Selection(ranges=tuple(map(range, starts, stops))))
