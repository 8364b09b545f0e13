"""The steps between LeRobot's making of its data loaders and its first training step."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from latentcache._util import text
from latentcache._util.user_code import explain_failure
from latentcache.errors import UsageError
from latentcache.integrations.lerobot import check
from latentcache.integrations.lerobot.clips import ClipTracer, TileEncoder, clip_options
from latentcache.integrations.lerobot.decoding import StockDecoder
from latentcache.integrations.lerobot.encoders import DecodedFrames, PolicyEncoder, camera_encoders
from latentcache.integrations.lerobot.fill import Contents, Filled, fill
from latentcache.integrations.lerobot.lookup import Lookup
from latentcache.integrations.lerobot.method import FrozenMethod
from latentcache.integrations.lerobot.options import Comparison, Options, TrainResult
from latentcache.integrations.lerobot.reader import CachedReader, CachedRows
from latentcache.integrations.lerobot.refusals import KNOWN_POLICIES, refusal, unchecked_because
from latentcache.integrations.lerobot.step import Step, seeded
from latentcache.integrations.lerobot.tracing import Tracer

Say = Callable[[str], None]
_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}


def use_cache(
    cfg: Any, step: Step, datasets: Sequence[Any], options: Options, say: Say
) -> tuple[Lookup | None, TrainResult]:
    """Fill the cache, check it, and make the datasets read from it.

    `datasets` has the training set, and then the evaluation set if there is one. The result has
    no `Lookup` with `--frames`, where the policy runs as it is.
    """
    remedy = "If lerobot-train runs with the same flags, pass --frames or correct --frozen."
    with seeded(step.device, 0), explain_failure("Trying the policy", remedy=remedy):
        decoder, meta = StockDecoder(datasets), datasets[0].meta
        if not set(meta.camera_keys) - set(meta.depth_keys):
            raise UsageError("The dataset has no RGB camera to cache. Train with lerobot-train.")
        tracer = None if options.frames else _make_tracer(cfg, step, datasets[0], options, say)
        as_clips = isinstance(tracer, ClipTracer)
        contents = _latents(cfg, tracer, datasets[0], options) if tracer else _frames(meta, options)
        filled = fill(contents, decoder, step, options, say)
        say(_describe_fill(filled, step.accelerator.num_processes))
        rows = {
            c: [CachedRows(k, decoder.lengths) for k in keys] for c, keys in filled.keys.items()
        }
        lookup = Lookup(tracer, {c: len(each) for c, each in rows.items()}) if tracer else None
        comparison = None
        for dataset in datasets:
            training = dataset is datasets[0]
            stock = check.load(step, dataset.reader, cfg.batch_size)
            dataset.reader = CachedReader(
                dataset.reader, rows, as_frames=options.frames, as_clips=as_clips
            )
            cached = check.load(step, dataset.reader, cfg.batch_size)
            check.require_same_samples(
                stock.batch, cached.batch, meta.camera_keys if lookup else []
            )
            if tracer and lookup:
                check.require_same_rows(tracer, lookup, stock.batch, cached.batch, training)
            if training and not unchecked_because(cfg):
                comparison = check.compare_steps(step, lookup, stock, cached, cfg.num_workers)
    say(_describe_check(comparison, filled))
    return lookup, TrainResult(
        cache=str(options.cache),
        output_dir=str(cfg.output_dir),
        rank=step.accelerator.process_index,
        keys=[stored.key for keys in filled.keys.values() for stored in keys],
        encoded_frames=filled.frames,
        fill_seconds=filled.seconds,
        comparison=comparison,
    )


def _make_tracer(cfg: Any, step: Step, dataset: Any, options: Options, say: Say) -> Tracer:
    path = options.frozen or KNOWN_POLICIES[cfg.policy.type].path
    known = KNOWN_POLICIES.get(cfg.policy.type)
    video = known.video if known and known.path == path else None
    method = FrozenMethod(step.policy, path, takes_clips=bool(video))
    # The optimizer exists by now and still lists these weights, as it does in a stock run. That
    # is what lets either trainer resume the other's checkpoint.
    if options.freeze and (count := method.freeze()):
        say(
            f"--freeze changes what is trained: the {count:,} weights of {method.path} keep their "
            "present values, where lerobot-train would train them."
        )
    method.install()
    common = step, method, dataset[len(dataset) // 3], list(dataset.meta.camera_keys)
    return ClipTracer(*common, video) if video else Tracer(*common)


def _frames(meta: Any, options: Options) -> list[Contents]:
    cameras = [camera for camera in meta.camera_keys if camera not in meta.depth_keys]
    contents = Contents(
        name=options.name or "frames",
        model=DecodedFrames(),
        cameras=cameras,
        bytes_per_frame=sum(math.prod(meta.features[camera]["shape"]) for camera in cameras),
        options={"device": "cpu", "batch_size": 8},
    )
    return [contents]


def _latents(cfg: Any, tracer: Tracer, dataset: Any, options: Options) -> list[Contents]:
    """Return what to cache of the frozen method's output: a tile's clips, or each camera's rows."""
    meta, name = dataset.meta, options.name or cfg.policy.type
    precision = _PRECISIONS.get(tracer.step.accelerator.mixed_precision, "float32")
    # A stock step runs the method on as many frames, so they are known to fit in memory.
    common = {"device": tracer.step.device, "batch_size": cfg.batch_size, "precision": precision}

    def contents(name: str, encoder: PolicyEncoder, cameras: list[str], **more: Any) -> Contents:
        if depth := set(cameras) & set(meta.depth_keys):
            raise refusal(
                f"The policy reads depth maps ({text.listing(depth)}), which cannot be cached.",
                "Leave them out of --policy.input_features",
            )
        return Contents(
            name=name,
            model=encoder,
            cameras=cameras,
            bytes_per_frame=encoder.bytes_per_frame,
            options=common | more | {"dtype": encoder.storage_type},
        )

    if isinstance(tracer, ClipTracer):
        clips = clip_options(dataset.reader.delta_indices or {}, tracer.cameras)
        tracer.shrink_placeholders()
        return [contents(name, TileEncoder(tracer), tracer.cameras, **clips)]
    # Each camera has an encoder of its own, since its statistics and weights may be its own.
    encoders = camera_encoders(tracer, _how_to_freeze(cfg, tracer.method, options))
    names = _short_names(meta.camera_keys)
    return [contents(f"{name}-{names[c]}", encoder, [c]) for c, encoder in encoders.items()]


def _how_to_freeze(cfg: Any, method: FrozenMethod, options: Options) -> str:
    if cfg.peft is not None:
        return "Leave its layers out of --peft.target_modules and --peft.full_training_modules"
    if not options.frozen:
        return f"Pass {KNOWN_POLICIES[cfg.policy.type].how_to_freeze}"
    can_freeze = method.modules and not options.freeze
    return "Pass --freeze" if can_freeze else "Freeze them with the policy's own flags"


def _short_names(cameras: Sequence[str]) -> Mapping[str, str]:
    """Name each camera by its last word, such as `top`, or in full if two would be alike."""
    full = {camera: re.sub(r"[^\w.+-]", "_", camera) for camera in cameras}
    short = {camera: name.rpartition(".")[2] for camera, name in full.items()}
    return short if len(set(short.values())) == len(short) else full


def _describe_fill(filled: Filled, processes: int) -> str:
    keys = text.listing(stored.key for keys in filled.keys.values() for stored in keys)
    if not filled.frames:
        return f"The cache is up to date: {keys}"
    share = f", as one of {processes} processes" if processes > 1 else ""
    images, seconds = text.count(filled.frames, filled.unit), text.duration(filled.seconds)
    return f"Cached {images} in {seconds}{share}: {keys}"


def _describe_check(comparison: Comparison | None, filled: Filled) -> str:
    if comparison is None:
        return "Checked one batch: the cache gives exactly the samples that LeRobot decodes."
    stock, cached = comparison.stock_seconds, comparison.cached_seconds
    lines = [
        "Checked one batch against real pixels: the relative error is "
        f"{comparison.loss_error:.1g} in the loss and {comparison.gradient_error:.1g} in the "
        "gradients.",
        f"A step takes about {cached:.3g} s from the cache and {stock:.3g} s without it: "
        f"{stock / cached:.1f} times as fast.",
    ]
    if stock < 1.05 * cached:
        lines.append("The cache gains little here, since the policy itself takes most of the time.")
    elif filled.frames:
        steps = text.count(math.ceil(filled.seconds / (stock - cached)), "step")
        lines.append(f"Filling the cache pays for itself after {steps}.")
    return "\n".join(lines)
