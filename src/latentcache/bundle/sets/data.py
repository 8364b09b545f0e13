"""Rebuilds the samples that a training run was trained on, from its keys in the set file.

For a run that had no cache, a few episodes of its dataset are encoded into a temporary one.
"""

from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from latentcache import cache as caches
from latentcache._util import text
from latentcache._util.hashing import digest
from latentcache._util.types import Array
from latentcache.bundle.module_state import get_attribute
from latentcache.bundle.save.describe import InputGroup, TrainingData, describe
from latentcache.bundle.sets.set_file import FIELD_OPTIONS, RunConfig
from latentcache.cache import Cache
from latentcache.errors import BundleError, SourceError, UsageError
from latentcache.pipeline.api import encode
from latentcache.sampling.fields import Field, Goal, Task, Text, Window
from latentcache.sampling.stats import NO_SPREAD, Stats, exact_stats, map_stats
from latentcache.scan.location import portable_source, resolve_source
from latentcache.scan.selection import Selection
from latentcache.sources import Episode, Source, open_source
from latentcache.sources.base import explain_read_errors

_MOST_EPISODES_READ = 300
_TEXT_OPTIONS = {"max_tokens", "text_padding"}
_ENCODE_OPTIONS = {"args", "source_args", "size", "fit", "interpolation", "pool", "precision"}
_ENCODE_OPTIONS |= {"dtype", "device", "batch_size", "flip", "rotate", *_TEXT_OPTIONS}


class RunCache(NamedTuple):
    """The cache with a run's latents: its two splits, and the names of the encoders in it."""

    train: Cache
    held_out: Cache | None
    encoder: str
    text_encoder: str | None


def describe_run(
    config: RunConfig, policy: nn.Module, scratch: Path, *, progress: bool
) -> TrainingData:
    """Describe a run's data. `policy` is needed because its attributes may hold statistics."""
    cache = _open_cache(config) if config.cache else _encode_cache(config, scratch, progress)
    # A view is a camera, or `CAMERA/OUTPUT` for an encoder with several outputs.
    views = [text.resolve(f"{cache.encoder}/{v}", cache.train.keys(), "view") for v in config.views]
    past = range((1 - config.obs_horizon) * config.stride, 1, config.stride)
    future = range(0, config.chunk * config.stride, config.stride)
    [normalize] = _normalizers(config, "obs", policy, [0])
    images = {"normalize": normalize, "join": config.join, **_field_options(config, "obs")}
    fields: dict[str, Field] = {
        "obs": Window(views, past, **images),
        "goal": Goal(views, mix="final", **images),
        "task_text": Task(),
    }
    groups: dict[str, InputGroup] = {}
    vectors = {"proprio": (config.proprio_fields, past), "action": (config.act_fields, future)}
    for group, (columns, offsets) in vectors.items():
        if columns:
            windows = _vector_fields(config, group, columns, offsets, policy, cache.train)
            fields |= windows
            groups[group] = list(windows)
    if cache.text_encoder:
        fields["task"] = Text(f"{cache.text_encoder}/task", tokens=config.text_tokens)
    default_inputs = [name for name in ("obs", "proprio", "task") if name in fields | groups]
    inputs = [groups.get(name, name) for name in config.inputs or default_inputs]
    fields = {name: _with_training_stats(f, config, cache.train) for name, f in fields.items()}
    samples = cache.train.samples(fields, edges="pad", missing="drop")
    data = describe(samples, inputs, groups["action"], cache.held_out, config.dataset_index)
    for name in data.stats.keys() & groups["action"]:
        data.stats[name] = _keeping_constants(data.stats[name])
    _require_tokens(config, cache.train, views)
    if not config.cache:
        data.ranges = _column_ranges(config, data.keys)
    return data


def _field_options(config: RunConfig, group: str) -> dict[str, Any]:
    """Return the `dims`, `relative_to` and `absolute` that the run gives for a group."""
    options = {name: getattr(config, name).get(group) for name in FIELD_OPTIONS}
    return {name: value for name, value in options.items() if value is not None}


def _vector_fields(
    config: RunConfig,
    group: str,
    columns: list[str],
    offsets: range,
    policy: nn.Module,
    cache: Cache,
) -> dict[str, Window]:
    """Return the fields that, joined along their last axis, give a group's vector."""
    if options := _field_options(config, group):  # These apply to the joined vector.
        [normalize] = _normalizers(config, group, policy, [0])
        joined = Window(columns, offsets, block=1, join="concat", normalize=normalize, **options)
        return {f"{group}:{'+'.join(columns)}": joined}
    widths = [int(np.prod(cache._snapshot.stored_key(name).spec.shape)) for name in columns]
    pairs = zip(columns, _normalizers(config, group, policy, widths), strict=True)
    return {f"{group}:{n}": Window(n, offsets, block=1, normalize=how) for n, how in pairs}


def _with_training_stats(field: Field, config: RunConfig, cache: Cache) -> Field:
    """Compute a relative field's statistics with the run's `edges`, on which they depend."""
    if isinstance(field, Window) and field.relative_to and isinstance(field.normalize, str):
        edges: Any = config.edges
        [stats] = cache.samples({"values": field}, edges=edges, missing="drop").stats.values()
        return replace(field, normalize=stats)
    return field


def _keeping_constants(stats: Stats) -> Stats:
    """Return statistics with which an action's dimension that never varied keeps its value.

    That is right whichever small number the run's own code divided that dimension by.
    """
    return exact_stats(stats.mean, np.maximum(stats._given_std, NO_SPREAD))


def _open_cache(config: RunConfig) -> RunCache:
    """Open the cache that the run was trained on, and split it as the run did."""
    cache = caches.open(str(config.cache), version=config.cache_version)
    folder, manifest = cache._snapshot.folder, cache._snapshot.manifest
    # Statistics that are named by their method are computed again from the cache's episodes.
    is_computed = any(isinstance(entry, str) for entry in config.normalize.values())
    versions = folder.version_numbers() if is_computed and not config.cache_version else []
    if any(folder.manifest(version).episodes != manifest.episodes for version in versions):
        raise UsageError(
            f"its cache's episodes have changed between versions {text.spans(versions)}, and with "
            "them the statistics. Give the one that it trained on as `cache_version`."
        )
    encoder = text.resolve(config.encoder, manifest.encoders, "encoder")
    texts = config.text_encoder and text.resolve(config.text_encoder, manifest.encoders, "encoder")
    if (val := config.val) is None:
        return RunCache(cache, None, encoder, texts)
    if isinstance(val, str) and val not in cache.splits:  # It is a range, such as "90:".
        episodes = [Episode(number, "", 0) for number in cache.episodes]
        val = [episode.number for episode in Selection.parse(val).pick(episodes)]
    return RunCache(*cache.split(val, seed=config.seed), encoder, texts)


def _encode_cache(config: RunConfig, scratch: Path, progress: bool) -> RunCache:
    """Encode the held-out episodes into a temporary cache, or one episode if there are none.

    The recording and the score need no more, so the same episodes serve as both splits.
    """
    given = config.encode
    if unknown := given.keys() - _ENCODE_OPTIONS:
        raise UsageError(
            f"encode has no {text.listing(unknown)}. Use: {text.listing(_ENCODE_OPTIONS)}."
        )
    if not all(isinstance(given.get(name, {}), dict) for name in ("args", "source_args")):
        raise UsageError(
            "`args` and `source_args` in `encode` must be mappings. Write {key: value}."
        )
    if isinstance(config.val, int | float):
        raise UsageError(
            "without a cache, `val` cannot be a share. Name the episodes, as in [3, 7]."
        )
    dataset = portable_source(str(config.dataset))
    with _open_dataset(config) as source:
        picked = Selection.parse(config.val).pick(source.episodes)
    episodes = [episode.number for episode in (picked[:1] if config.val is None else picked)]
    # Runs with the same dataset share a cache, and those with the same encoder share its latents.
    path = scratch / digest(str(dataset), given.get("source_args"))

    def add_encoder(model: str, role: str, **options: Any) -> str:
        name = f"{role}-{digest(model, options | {'cameras': None})[:8]}"
        # Training saw latents that were not rounded for storage.
        options.setdefault("dtype", "float32")
        encode(dataset, path, model, name=name, episodes=episodes, progress=progress, **options)
        return name

    for_images = {key: value for key, value in given.items() if key not in _TEXT_OPTIONS}
    encoder = add_encoder(config.encoder, "image", cameras=config.views, **for_images)
    for_texts = {k: v for k, v in given.items() if k in {*_TEXT_OPTIONS, "source_args", "device"}}
    model = config.text_encoder
    text_encoder = model and add_encoder(model, "text", kind="texts", **for_texts)
    cache = caches.open(path).select(episodes)
    return RunCache(cache, None if config.val is None else cache, encoder, text_encoder)


def _open_dataset(config: RunConfig) -> closing[Source]:
    """Open the run's dataset to read its episodes and columns. No camera is downloaded."""
    path = resolve_source(str(config.dataset), Selection.parse(None), (), progress=False)
    return closing(open_source(path, config.encode.get("source_args")))


def _column_ranges(config: RunConfig, keys: Collection[str]) -> dict[str, tuple[Array, Array]]:
    """Return each column's lowest and highest value, over episodes spread through the dataset."""
    chunks: dict[str, list[Array]] = {}
    with _open_dataset(config) as source:
        for episode in source.episodes[:: 1 + len(source.episodes) // _MOST_EPISODES_READ]:
            with suppress(SourceError), explain_read_errors():  # Bad episodes are skipped.
                for name, values in source.rows(episode).columns.items():
                    chunks.setdefault(name, []).append(values[np.isfinite(values)].astype(float))
    columns = {name: np.concatenate(chunks[name]) for name in chunks.keys() & keys}
    return {name: (each.min(initial=0), each.max(initial=0)) for name, each in columns.items()}


def _normalizers(config: RunConfig, group: str, policy: nn.Module, widths: list[int]) -> list[Any]:
    """Return the `normalize` argument for each field of a group: None, a method or `Stats`.

    `widths` has the number of values in each field's row. The set file gives statistics for the
    joined vector, and they are split by these widths.
    """
    given = config.normalize.get(group)
    if isinstance(given, str) and not config.cache:
        raise UsageError(
            f"without a cache, training's statistics of {group} are unknown. In `normalize`, give "
            "its `mean` and `std`, as numbers or as the policy's attributes."
        )
    if not isinstance(given, dict):
        return [given] * len(widths)
    names = ("mean", "std") if "mean" in given else ("low", "high")
    if given.keys() != {*names}:
        raise UsageError(f"normalize.{group} needs `mean` and `std`, or `low` and `high`.")
    values = [_statistic(given[name], policy) for name in names]
    stats = Stats(*values) if "mean" in given else Stats.from_range(*values)
    if len(widths) == 1 or stats.mean.size == 1:
        return [stats] * len(widths)
    if stats.mean.size != sum(widths):
        raise UsageError(f"normalize.{group} has {stats.mean.size} values. Give {sum(widths)}.")
    parts = map(slice, np.cumsum([0, *widths]), np.cumsum(widths))
    return [map_stats(partial(_flat_part, part), stats) for part in parts]


def _flat_part(part: slice, values: Array) -> Array:
    return values.ravel()[part]


def _statistic(given: Any, policy: nn.Module) -> Any:
    """Return the numbers that were given, or the value of the policy's attribute of that name."""
    if not isinstance(given, str):
        return given
    if (value := get_attribute(policy, given)) is None:
        raise BundleError(f"the policy has no statistics in {given!r}. Name its attribute.")
    return np.squeeze(value.detach().double().numpy() if isinstance(value, Tensor) else value)


def _require_tokens(config: RunConfig, cache: Cache, views: list[str]) -> None:
    """Raise if the run's `tokens` is not the number of tokens in one frame, over all views."""
    shape = cache._snapshot.stored_key(views[0]).spec.shape
    per_view = shape[0] if len(shape) > 1 else 1
    views = views if config.join == "views" else views[:1]  # Otherwise they share their tokens.
    if config.tokens not in (None, per_view * len(views)):
        raise BundleError(
            f"its config has {config.tokens} tokens, and {text.count(len(views), 'view')} of "
            f"{per_view} give {per_view * len(views)}. Correct its views, its size or its pooling."
        )
