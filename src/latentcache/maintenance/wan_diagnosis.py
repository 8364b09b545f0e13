"""Why latents differ from a reference: each usual mistake is made on purpose, to see if it fits."""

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

_LATENTS_PER_TRIAL = 6
"""The VAE is causal, so a prefix of the frames gives a prefix of the latents."""
_FARTHEST_SHIFT = 8
_MOST_LEFT = 0.4
"""The share of the error that a cause may leave unexplained."""


@dataclass(frozen=True)
class ClipAttempt:
    """One way to make latents."""

    loaded: LoadedEncoder
    scanner: SourceScanner
    episode: Episode
    frames: range
    settings: Settings
    alter: Callable[[Array], Array] = lambda pixels: pixels

    def encode(self) -> Array:
        def ready(pixels: Array) -> Array:
            return prepare(self.alter(pixels), self.settings.size, self.settings)

        camera, wanted = self.scanner.cameras[0], np.array(self.frames)
        try:
            pieces = list(read_frames(self.scanner, self.episode, camera, ready, wanted))
        except SourceError as error:
            raise SourceError(
                f"Cannot read {self.episode.name}: {error}. Fetch it again."
            ) from None
        outputs = self.loaded.encoder("clips").encode([torch.from_numpy(np.concatenate(pieces))])
        return outputs[""].float().cpu().numpy()


def of_video(clip: ClipAttempt, ours: Array, expected: Array) -> str | None:
    if cause := _scale_or_offset(ours, expected):
        return cause
    ours, expected = ours[:_LATENTS_PER_TRIAL], expected[:_LATENTS_PER_TRIAL]
    clip = replace(clip, frames=clip.frames[: 4 * len(ours) - 3])
    errors = {cause: relative_error(trial.encode(), expected) for cause, trial in _mistakes(clip)}
    latents, channels, height, width = ours.shape
    unordered = ours.transpose(1, 0, 2, 3).reshape(latents, height, width, channels)
    errors["the channel order: the reference's rows are not ordered by frame, row and column"] = (
        relative_error(unordered.transpose(0, 3, 1, 2), expected)
    )
    fitted, _, _ = _fit(ours, expected, axes=(0, 2, 3))
    if fitted is not None and ours[:, 0].size >= 16:  # Fewer values would fit many a line.
        cause = "a scale or offset for each channel, such as the VAE's mean and deviation"
        errors[cause] = relative_error(fitted, expected)
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < _MOST_LEFT * relative_error(ours, expected) else None


def of_text(ours: Array, expected: Array, tokens: int) -> str | None:
    """Both have padding after `tokens` rows, if the reference is as it should be."""
    error = relative_error(expected[:tokens], ours[:tokens])
    if relative_error(expected[-tokens:], ours[:tokens]) < _MOST_LEFT * error:
        return "text padding: the reference has it before the tokens, and latentcache after them"
    if (is_kept := expected[tokens:].any()) != ours[tokens:].any():
        return (
            f"text padding: the reference's rows past its {tokens} tokens are "
            f"{'not ' if is_kept else ''}zero; pass --text-padding {'model' if is_kept else 'zero'}"
        )
    return _scale_or_offset(ours[:tokens], expected[:tokens])


def _mistakes(clip: ClipAttempt) -> Iterator[tuple[str, ClipAttempt]]:
    for cause, alter in (
        ("the channel order: the reference has red and blue swapped", lambda p: p[..., ::-1]),
        ("the reference's frames are upside down", lambda p: p[:, ::-1]),
        ("the reference's frames are turned by 180 degrees", lambda p: p[:, ::-1, ::-1]),
    ):
        yield cause, replace(clip, alter=alter)
    frames, stride = clip.frames, clip.frames.step
    for shift in {*range(-_FARTHEST_SHIFT, _FARTHEST_SHIFT + 1), stride, -stride, -frames[0]} - {0}:
        moved = range(frames.start + shift, frames.stop + shift, stride)
        if moved[0] >= 0 and moved[-1] < clip.episode.length:
            cause = f"a frame shift: the reference starts at frame {moved[0]}, not {frames[0]}"
            yield cause, replace(clip, frames=moved)
    for option, choices in (("interpolation", Interpolation), ("fit", Fit)):
        for choice in set(get_args(choices)) - {getattr(clip.settings, option)}:
            settings = replace(clip.settings, **{option: choice})
            yield f"the resize: pass --{option} {choice}", replace(clip, settings=settings)
    for mode in ("nearest", "bicubic") if clip.settings.size else ():
        cause = f"the resize: the reference's is {mode} without antialiasing, unlike the server's"
        yield cause, replace(clip, alter=partial(_resize, size=clip.settings.size, mode=mode))


def _resize(pixels: Array, size: Size | None, mode: str) -> Array:
    planes = torch.from_numpy(pixels.astype(np.float32)).permute(0, 3, 1, 2)
    return F.interpolate(planes, size, mode=mode).permute(0, 2, 3, 1).numpy()


def _scale_or_offset(ours: Array, expected: Array) -> str | None:
    fitted, scale, offset = _fit(ours, expected, axes=None)
    if fitted is None or relative_error(fitted, expected) > _MOST_LEFT * relative_error(
        ours, expected
    ):
        return None
    return f"a scale or offset: the reference is {scale.item():.3g} * z {offset.item():+.3g}"


def _fit(
    ours: Array, expected: Array, axes: tuple[int, ...] | None
) -> tuple[Array | None, Array, Array]:
    """The best `scale * ours + offset`, or None if it explains little more than a constant does."""

    def mean(values: Array) -> Array:
        return np.asarray(values.mean(axes, np.float64, keepdims=True))

    centred = ours - mean(ours)
    scale = mean(centred * expected) / np.maximum(mean(centred**2), 1e-30)
    offset = mean(expected) - scale * mean(ours)
    fitted = scale * ours + offset
    constant = np.broadcast_to(mean(expected), expected.shape)
    is_close = relative_error(fitted, expected) < _MOST_LEFT * relative_error(constant, expected)
    return fitted if is_close else None, scale, offset
