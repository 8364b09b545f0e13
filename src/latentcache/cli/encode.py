"""The commands that fill a cache, or export it."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import latentcache as lc
from latentcache._util.kinds import Kind
from latentcache.cli import output
from latentcache.cli.app import JsonFlag, NameFlag, app, read_pairs
from latentcache.encoders.settings import Fit, Flip, Interpolation, Padding, Precision


@app.command(sort_key=1)
def demo(
    dir: Path = Path("latentcache-demo"), /, *, device: str = "auto", json: JsonFlag = False
) -> int:
    """Record a reach task, encode it with DINOv2, train on the cache, and drive it by a bundle.

    Parameters
    ----------
    dir
        Where the dataset, cache, bundle and picture of the rollouts go. Default: latentcache-demo.
    device
        cpu, cuda, cuda:1 or mps. Default: the fastest there is.
    """
    from latentcache.demo import run_demo

    return output.finish(run_demo(dir, device=device, say=output.say), output.demo, json)


@app.command(sort_key=2)
def encode(
    source: str,
    cache: Path,
    /,
    *,
    encoder: str,
    name: NameFlag = None,
    arg: list[str] | None = None,
    kind: Kind | None = None,
    source_arg: list[str] | None = None,
    cameras: str | None = None,
    episodes: str | None = None,
    size: str | None = None,
    fit: Fit = "stretch",
    interpolation: Interpolation | None = None,
    flip: Flip | None = None,
    rotate: int | None = None,
    pool: str | None = None,
    stride: int | None = None,
    fps: float | None = None,
    clip_frames: int | None = None,
    max_tokens: int | None = None,
    text_padding: Padding | None = None,
    prompt: str | None = None,
    parent: str | None = None,
    variants: int | None = None,
    variant_crop: float | None = None,
    variant_color: float | None = None,
    precision: Precision = "float32",
    dtype: Precision | None = None,
    device: str = "auto",
    batch_size: int | None = None,
    threads: int | None = None,
    workers: int | None = None,
    shard: str | None = None,
    ray: str | None = None,
    dry_run: bool = False,
    skip_bad: bool = False,
    replace: bool = False,
    prune: bool = False,
    json: JsonFlag = False,
) -> int:
    """Encode a dataset into a cache. Run it again to resume, or to catch up with the dataset.

    Parameters
    ----------
    source
        A dataset's file or folder, or hf://OWNER/NAME. `latentcache inspect` says what it holds.
    cache
        The cache's folder.
    encoder
        A Hugging Face name or folder, file.py:factory, or package.module:factory.
    name
        The encoder's name in the cache's keys. Default: its last component.
    arg
        KEY=VALUE for the factory. May be repeated.
    kind
        What the encoder is given. Default: a Hugging Face model's own, else frames, or samples
        from a label file.
    source_arg
        KEY=VALUE for the source's reader, such as images=frame_paths. May be repeated. The cache
        remembers each, and KEY=null forgets it.
    cameras
        Comma-separated cameras. Default: all.
    episodes
        The source's numbers, such as 0:50 or 3,7,20:, or its splits' names. Default: all.
    size
        Resize frames to 224 or HxW, and for clips also by camera: 256x320,wrist=128x160.
        Default: a vision backbone's own size, else no resize.
    fit
        Stretch the whole frame, crop its centre, or pad it with black. Default: stretch.
    interpolation
        Default: a Hugging Face model's own, else bilinear.
    flip
        Turn frames upside down, or mirror them. Live frames get the same.
    rotate
        Then turn them anticlockwise, by 90, 180 or 270 degrees.
    pool
        For a vision backbone: 4x4 or another grid, cls, mean or patches. For a text model: tokens,
        cls or mean. For a vision-language model: last or mean. Default: the first of each.
    stride
        For clips: take every Nth frame. Default: 1.
    fps
        For clips: take the stride that comes nearest to this rate.
    clip_frames
        Cut segments into clips of this many frames. Default: each segment is one clip.
    max_tokens
        Where texts are cut. Default: the model's positions, and 512 for T5.
    text_padding
        Whether the rows past a text's tokens are zero, and not stored, or the model's own.
        Default: zero.
    prompt
        For a vision-language model: a template over each sample's labels, such as "Goal: {goal}".
    parent
        Run the encoder as a head, on the cached rows of this key.
    variants
        For frames: also encode this many seeded crops and colour shifts of each episode.
    variant_crop
        The least share of each side that a variant keeps. Default: 0.85.
    variant_color
        The most by which a variant's brightness and saturation change. Default: 0.2.
    precision
        What the model computes in. Default: float32.
    dtype
        What latents are stored in. Default: float16 for features, bfloat16 for Wan and text,
        float32 for posteriors, beliefs and heads.
    device
        cpu, cuda, cuda:1 or mps. Default: the fastest there is.
    batch_size
        Frames, texts or samples in a batch. Default: by device and frame size.
    threads
        Threads that decode and resize, in each worker. Default: its share of the cores.
    workers
        Encode in this many child processes. Default: one for each GPU, if there are several.
    shard
        Do part I of N, counted from 0, as in 3/16. The last to finish publishes. Under torchrun,
        auto.
    ray
        Encode on the Ray cluster at HOST:PORT or auto, or on one that is started here: local.
    dry_run
        Say what would be done and why, with disk and time, and write nothing.
    skip_bad
        Leave out bad episodes, and record them.
    replace
        Let a changed recipe, or another dataset, replace what the cache holds.
    prune
        Remove episodes that have left the source.
    """
    with redirect_stdout(sys.stderr):  # An encoder may print, and stdout is for the result.
        result = lc.encode(
            source,
            cache,
            encoder,
            name=name,
            args=read_pairs("--arg", arg),
            kind=kind,
            source_args=read_pairs("--source-arg", source_arg),
            cameras=cameras,
            episodes=episodes,
            size=size,
            fit=fit,
            interpolation=interpolation,
            flip=flip,
            rotate=rotate,
            pool=pool,
            stride=stride,
            fps=fps,
            clip_frames=clip_frames,
            max_tokens=max_tokens,
            text_padding=text_padding,
            prompt=prompt,
            parent=parent,
            variants=variants,
            variant_crop=variant_crop,
            variant_color=variant_color,
            precision=precision,
            dtype=dtype,
            device=device,
            batch_size=batch_size,
            threads=threads,
            workers=workers,
            shard=shard,
            ray=ray,
            dry_run=dry_run,
            skip_bad=skip_bad,
            replace=replace,
            prune=prune,
        )
    return output.finish(result, output.build, json)


@app.command(name="import", sort_key=5)
def import_(
    path: Path,
    cache: Path,
    /,
    *,
    format: str,
    skip_bad: bool = False,
    replace: bool = False,
    prune: bool = False,
    json: JsonFlag = False,
) -> int:
    """Take latents that another script made into a cache.

    Parameters
    ----------
    path
        The folder of latent files, or for belief-pt, one split's file.
    cache
        The cache's folder.
    format
        The files' layout: flat-npy, episode-npy or belief-pt.
    skip_bad
        Leave out bad episodes, and record them.
    replace
        Let another dataset replace what the cache holds.
    prune
        Remove episodes that have left the files.
    """
    result = lc.import_latents(
        path, cache, format=format, skip_bad=skip_bad, replace=replace, prune=prune
    )
    return output.finish(result, output.imported, json)


@app.command(sort_key=6)
def export(
    cache: Path,
    out: Path,
    /,
    *,
    format: str,
    stream: list[str] | None = None,
    suffix: str = "",
    source: str | None = None,
    skip_bad: bool = False,
    replace: bool = False,
    json: JsonFlag = False,
) -> int:
    """Write a cache's latents as the files that another trainer reads.

    Parameters
    ----------
    cache
        The cache's folder.
    out
        The folder for the files. For belief-pt and swm-hdf5, it may be the file itself.
    format
        flat-npy, episode-npy, belief-pt, lingbot-va or swm-hdf5.
    stream
        An encoder, stream or key to export. May be repeated. Default: all that fit the format.
    suffix
        Ends the files' names, so that several encoders' lie side by side.
    source
        Where the dataset is now.
    skip_bad
        Leave out the segments that LingBot-VA cannot train on.
    replace
        Overwrite or remove files in the way that latentcache did not write.
    """
    outcome = lc.export(
        cache,
        out,
        format=format,
        streams=stream or (),
        suffix=suffix,
        source=source,
        skip_bad=skip_bad,
        replace=replace,
    )
    return output.finish(outcome, output.exported, json)
