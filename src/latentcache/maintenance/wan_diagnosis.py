"""Finds out why Wan's latents differ from a reference file's.

Each common mismatch, such as swapped colour channels, is applied on purpose. If one of them
removes most of the error, it is the likely cause. Here `ours` is always what latentcache computed,
and `expected` is what the reference holds.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import numpy as np
import torch
import torch.nn.functional as F

from latentcache._util.types import Array
from latentcache.encoders.compare import relative_error
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.encoders.preprocess import prepare
from latentcache.encoders.settings import Fit, Interpolation, Settings, Size
from latentcache.errors import SourceError
from latentcache.scan.scanner import SourceScanner, read_frames
from latentcache.sources import Episode

_LATENTS_PER_ATTEMPT = 6
"""Only the start of a clip is tried. The VAE is causal, so later frames do not affect it."""
_MAX_SHIFT = 8
"""The largest frame shift that is tried, in either direction."""
_MAX_UNEXPLAINED = 0.4
"""The fraction of the error that a cause may leave unexplained."""


@dataclass(frozen=True)
class ClipAttempt:
    """One way to encode a clip: which frames are taken, and how they are preprocessed."""

    loaded: LoadedEncoder
    scanner: SourceScanner
    episode: Episode
    frames: range
    settings: Settings
    alter: Callable[[Array], Array] = lambda pixels: pixels
    """Changes the decoded frames `[n, H, W, 3]` before the usual preprocessing."""

    def encode(self) -> Array:
        """Return the clip's latents, as float32 `[latents, channels, height, width]`."""

        def preprocess(pixels: Array) -> Array:
            return prepare(self.alter(pixels), self.settings.size, self.settings)

        episode, camera = self.episode, self.scanner.cameras[0]
        try:
            chunks = read_frames(self.scanner, episode, camera, preprocess, np.array(self.frames))
            clip = torch.from_numpy(np.concatenate(list(chunks)))
        except SourceError as error:
            raise SourceError(f"Cannot read {episode.name}: {error}. Fetch it again.") from None
        return self.loaded.encoder("clips").encode([clip])[""].float().cpu().numpy()


def diagnose_video(clip: ClipAttempt, ours: Array, expected: Array) -> str | None:
    """Return the likely cause of the difference between a clip's latents, or None if none fits."""
    if cause := _scale_or_offset(ours, expected):
        return cause
    ours, expected = ours[:_LATENTS_PER_ATTEMPT], expected[:_LATENTS_PER_ATTEMPT]
    # Wan makes one latent of the first frame, and one of every four frames after it.
    clip = replace(clip, frames=clip.frames[: 4 * len(ours) - 3])
    # Collect the error that would remain under each possible cause.
    errors = {cause: relative_error(other.encode(), expected) for cause, other in _mismatches(clip)}

    latents, channels, height, width = ours.shape
    misordered = ours.transpose(1, 0, 2, 3).reshape(latents, height, width, channels)
    cause = "the channel order: the reference's rows are not ordered by frame, row and column"
    errors[cause] = relative_error(misordered.transpose(0, 3, 1, 2), expected)

    fitted, _, _ = _fit_line(ours, expected, axes=(0, 2, 3))
    # With fewer than 16 values in a channel, a line could fit them by chance.
    if fitted is not None and ours[:, 0].size >= 16:
        cause = "a scale or offset for each channel, such as the VAE's mean and deviation"
        errors[cause] = relative_error(fitted, expected)

    best = min(errors, key=lambda cause: errors[cause])
    return best if errors[best] < _MAX_UNEXPLAINED * relative_error(ours, expected) else None


def diagnose_text(ours: Array, expected: Array, tokens: int) -> str | None:
    """Return the likely cause of the difference between text embeddings, or None if none fits.

    Both are `[rows, width]`. Each should have one row for each of the `tokens`, and then padding.
    """
    error = relative_error(expected[:tokens], ours[:tokens])
    if relative_error(expected[-tokens:], ours[:tokens]) < _MAX_UNEXPLAINED * error:
        return "text padding: the reference has it before the tokens, and latentcache after them"
    if (nonzero := expected[tokens:].any()) != ours[tokens:].any():
        return (
            f"text padding: the reference's rows past its {tokens} tokens are "
            f"{'not ' if nonzero else ''}zero; pass --text-padding {'model' if nonzero else 'zero'}"
        )
    return _scale_or_offset(ours[:tokens], expected[:tokens])


def _mismatches(clip: ClipAttempt) -> Iterator[tuple[str, ClipAttempt]]:
    """Yield each common mismatch in the frames, with an attempt that reproduces it."""
    for cause, alter in (
        ("the channel order: the reference has red and blue swapped", lambda p: p[..., ::-1]),
        ("the reference's frames are upside down", lambda p: p[:, ::-1]),
        ("the reference's frames are turned by 180 degrees", lambda p: p[:, ::-1, ::-1]),
    ):
        yield cause, replace(clip, alter=alter)
    frames, stride = clip.frames, clip.frames.step
    # Shift by a few frames, by one stride, and back to the episode's first frame.
    for shift in {*range(-_MAX_SHIFT, _MAX_SHIFT + 1), stride, -stride, -frames[0]} - {0}:
        shifted = range(frames.start + shift, frames.stop + shift, stride)
        if shifted[0] >= 0 and shifted[-1] < clip.episode.length:
            cause = f"a frame shift: the reference starts at frame {shifted[0]}, not {frames[0]}"
            yield cause, replace(clip, frames=shifted)
    for option, choices in (("interpolation", Interpolation), ("fit", Fit)):
        for choice in set(get_args(choices)) - {getattr(clip.settings, option)}:
            settings = replace(clip.settings, **{option: choice})
            yield f"the resize: pass --{option} {choice}", replace(clip, settings=settings)
    for mode in ("nearest", "bicubic") if clip.settings.size else ():
        cause = f"the resize: the reference's is {mode} without antialiasing, unlike the server's"
        yield cause, replace(clip, alter=partial(_resize, size=clip.settings.size, mode=mode))


def _resize(pixels: Array, size: Size | None, mode: str) -> Array:
    """Resize frames `[n, H, W, 3]` without antialiasing."""
    channels_first = torch.from_numpy(pixels.astype(np.float32)).permute(0, 3, 1, 2)
    return F.interpolate(channels_first, size, mode=mode).permute(0, 2, 3, 1).numpy()


def _scale_or_offset(ours: Array, expected: Array) -> str | None:
    """Return the cause if one scale and one offset for all values explain most of the error."""
    fitted, scale, offset = _fit_line(ours, expected, axes=None)
    limit = _MAX_UNEXPLAINED * relative_error(ours, expected)
    if fitted is None or relative_error(fitted, expected) > limit:
        return None
    return f"a scale or offset: the reference is {scale.item():.3g} * z {offset.item():+.3g}"


def _fit_line(
    ours: Array, expected: Array, axes: tuple[int, ...] | None
) -> tuple[Array | None, Array, Array]:
    """Fit `scale * ours + offset` to `expected` by least squares over `axes`, or over all values.

    Return the fitted values, the scale and the offset. The fitted values are None if they are not
    much closer to `expected` than a constant is.
    """

    def mean(values: Array) -> Array:
        return np.asarray(values.mean(axes, np.float64, keepdims=True))

    centred = ours - mean(ours)
    scale = mean(centred * expected) / np.maximum(mean(centred**2), 1e-30)
    offset = mean(expected) - scale * mean(ours)
    fitted = scale * ours + offset
    constant_error = relative_error(np.broadcast_to(mean(expected), expected.shape), expected)
    is_close = relative_error(fitted, expected) < _MAX_UNEXPLAINED * constant_error
    return fitted if is_close else None, scale, offset
