"""The samples that a set file says a run was trained on."""

from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from latentcache import cache as caches
from latentcache._util import text
from latentcache._util.hashing import digest
from latentcache._util.types import Array
from latentcache.bundle.module_state import attribute
from latentcache.bundle.save.describe import Description, InputGroup
from latentcache.bundle.sets.set_file import RunConfig
from latentcache.cache import Cache
from latentcache.errors import BundleError, SourceError, UsageError
from latentcache.pipeline.api import encode
from latentcache.sampling.fields import Field, Goal, Text, Window
from latentcache.sampling.stats import Stats
from latentcache.scan.location import as_written, resolve_source
from latentcache.scan.selection import Selection
from latentcache.sources import Episode, Source, open_source
from latentcache.sources.base import explain_read_errors

_MOST_EPISODES = 300
_SCALED = ("obs", "proprio", "action")
_ENCODE_OPTIONS = {"args", "source_args", "size", "fit", "interpolation", "pool", "precision"}
_ENCODE_OPTIONS |= {"dtype", "device", "batch_size", "max_tokens", "text_padding", "flip", "rotate"}
_OF_TEXTS = {"max_tokens", "text_padding"}


class Data(NamedTuple):
    train: Cache
    held_out: Cache | None
    encoder: str
    text_encoder: str | None
    """Both as the cache names them."""


def describe_run(
    entry: RunConfig, policy: nn.Module, scratch: Path, *, progress: bool
) -> tuple[Description, Array | None]:
    """Returns the positions of the held-out episodes too."""
    if unknown := entry.normalize.keys() - {*_SCALED}:
        raise UsageError(f"normalize has no {text.listing(unknown)}. Use: {', '.join(_SCALED)}.")
    data = (
        _cached(entry, entry.cache) if entry.cache else _encoded(entry, scratch, progress=progress)
    )
    views = [_view(data.train, data.encoder, view) for view in entry.views]
    past = range((1 - entry.obs_horizon) * entry.stride, 1, entry.stride)
    ahead = range(0, entry.chunk * entry.stride, entry.stride)
    [scale] = _scales(entry, "obs", policy, [0])
    fields: dict[str, Field] = {
        "obs": Window(views, past, normalize=scale),
        "goal": Goal(views, mix="final", normalize=scale),
    }
    ports: dict[str, InputGroup] = {}
    for port, columns, offsets in (
        ("proprio", entry.proprio_fields, past),
        ("action", entry.act_fields, ahead),
    ):
        widths = [int(np.prod(data.train._snapshot.rows(name).spec.shape)) for name in columns]
        own = zip(columns, _scales(entry, port, policy, widths), strict=True)
        windows = {f"{port}:{n}": Window(n, offsets, block=1, normalize=scale) for n, scale in own}
        fields |= windows
        ports |= {port: list(windows)} if windows else {}
    if data.text_encoder:
        fields["task"] = Text(f"{data.text_encoder}/task", tokens=entry.text_tokens)
    usual = [name for name in ("obs", "proprio", "task") if name in fields | ports]
    inputs = [ports.get(name, name) for name in entry.inputs or usual]
    samples = data.train.samples(fields, edges="pad", missing="drop")
    description = Description(samples, inputs, ports["action"])
    _require_tokens(entry, data.train, views)
    if not entry.cache:
        description.extremes = _extremes(entry, description.keys)
    return description, description.positions_of(data.held_out)


def _cached(entry: RunConfig, path: str) -> Data:
    cache = caches.open(path, version=entry.cache_version)
    folder, episodes = cache._snapshot.folder, cache._snapshot.manifest.episodes
    is_measured = any(isinstance(scale, str) for scale in entry.normalize.values())
    versions = folder.version_numbers() if is_measured and not entry.cache_version else []
    if any(folder.manifest(version).episodes != episodes for version in versions):
        raise UsageError(
            f"its cache's episodes have changed between versions {text.spans(versions)}, and with "
            "them the statistics. Give the one that it trained on as `cache_version`."
        )
    names = cache._snapshot.manifest.encoders
    encoder = text.resolve(entry.encoder, names, "encoder")
    texts = entry.text_encoder and text.resolve(entry.text_encoder, names, "encoder")
    if (val := entry.val) is None:
        return Data(cache, None, encoder, texts)
    if isinstance(val, str) and val not in cache.splits:
        listed = [Episode(number, "", 0) for number in cache.episodes]
        val = [episode.number for episode in Selection.parse(val).pick(listed)]
    return Data(*cache.split(val, seed=entry.seed), encoder, texts)


def _encoded(entry: RunConfig, scratch: Path, *, progress: bool) -> Data:
    """Only the episodes that the proof and the score need."""
    if unknown := entry.encode.keys() - _ENCODE_OPTIONS:
        raise UsageError(
            f"encode has no {text.listing(unknown)}. Use: {text.listing(_ENCODE_OPTIONS)}."
        )
    if not all(isinstance(entry.encode.get(name, {}), dict) for name in ("args", "source_args")):
        raise UsageError(
            "`args` and `source_args` in `encode` must be mappings. Write {key: value}."
        )
    if isinstance(entry.val, int | float):
        raise UsageError(
            "without a cache, `val` cannot be a share. Name the episodes, as in [3, 7]."
        )
    dataset = as_written(str(entry.dataset))
    with _open_dataset(entry) as source:
        picked = Selection.parse(entry.val).pick(source.episodes)
    episodes = [episode.number for episode in (picked[:1] if entry.val is None else picked)]
    path = scratch / digest(str(dataset), entry.encode.get("source_args"))

    def run(model: str, role: str, **options: Any) -> str:
        name = f"{role}-{digest(model, options | {'cameras': None})[:8]}"
        # Training saw latents that were not rounded for storage.
        options.setdefault("dtype", "float32")
        encode(dataset, path, model, name=name, episodes=episodes, progress=progress, **options)
        return name

    of_images = {k: v for k, v in entry.encode.items() if k not in _OF_TEXTS}
    encoder = run(entry.encoder, "image", cameras=entry.views, **of_images)
    of_texts = {k: v for k, v in entry.encode.items() if k in {*_OF_TEXTS, "source_args", "device"}}
    texts = entry.text_encoder and run(entry.text_encoder, "text", kind="texts", **of_texts)
    cache = caches.open(path).select(episodes)
    return Data(cache, None if entry.val is None else cache, encoder, texts)


def _open_dataset(entry: RunConfig) -> closing[Source]:
    """For its rows."""
    path = resolve_source(str(entry.dataset), Selection.parse(None), (), progress=False)
    return closing(open_source(path, entry.encode.get("source_args")))


def _extremes(entry: RunConfig, keys: Collection[str]) -> dict[str, tuple[Array, Array]]:
    """Of the whole dataset's columns, by up to some hundred episodes."""
    rows: dict[str, list[Array]] = {}
    with _open_dataset(entry) as source:
        for episode in source.episodes[:: 1 + len(source.episodes) // _MOST_EPISODES]:
            with suppress(SourceError), explain_read_errors():
                for name, values in source.rows(episode).columns.items():
                    rows.setdefault(name, []).append(values[np.isfinite(values)].astype(float))
    joined = {name: np.concatenate(rows[name]) for name in rows.keys() & keys}
    return {name: (each.min(initial=0), each.max(initial=0)) for name, each in joined.items()}


def _view(cache: Cache, encoder: str, view: str) -> str:
    """`view` is a camera, or `CAMERA/OUTPUT`."""
    return text.resolve(f"{encoder}/{view}", cache.keys(), "view")


def _scales(entry: RunConfig, port: str, policy: nn.Module, widths: list[int]) -> list[Any]:
    """For each of the fields that are joined in a port."""
    given = entry.normalize.get(port)
    if isinstance(given, str) and not entry.cache:
        raise UsageError(
            f"without a cache, training's statistics of {port} are unknown. In `normalize`, give "
            "its `mean` and `std`, as numbers or as the policy's attributes."
        )
    if not isinstance(given, dict):
        return [given] * len(widths)
    names = ("mean", "std") if "mean" in given else ("low", "high")
    if given.keys() != {*names}:
        raise UsageError(f"normalize.{port} needs `mean` and `std`, or `low` and `high`.")
    values = [_numbers(given[name], policy) for name in names]
    stats = Stats(*values) if "mean" in given else Stats.from_range(*values)
    if len(widths) == 1 or stats.mean.size == 1:
        return [stats] * len(widths)
    if stats.mean.size != sum(widths):
        raise UsageError(f"normalize.{port} has {stats.mean.size} values. Give {sum(widths)}.")
    parts = (np.split(each.ravel(), np.cumsum(widths)[:-1]) for each in (stats.mean, stats.std))
    return list(map(Stats, *parts))


def _numbers(given: Any, policy: nn.Module) -> Any:
    if not isinstance(given, str):
        return given
    if (value := attribute(policy, given)) is None:
        raise BundleError(f"the policy has no statistics in {given!r}. Name its attribute.")
    return np.squeeze(value.detach().double().numpy() if isinstance(value, Tensor) else value)


def _require_tokens(entry: RunConfig, cache: Cache, views: list[str]) -> None:
    shape = cache._snapshot.rows(views[0]).spec.shape
    each = shape[0] if len(shape) > 1 else 1
    if entry.tokens not in (None, each * len(views)):
        raise BundleError(
            f"its config has {entry.tokens} tokens, and {text.count(len(views), 'view')} of "
            f"{each} give {each * len(views)}. Correct its views, its size or its pooling."
        )
