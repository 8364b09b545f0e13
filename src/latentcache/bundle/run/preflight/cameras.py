"""Tells whether a camera is blank, BGR, upside down, mirrored, or swapped with another.

A frame is corrected for each mistake in turn, and encoded. It has the mistake if the corrected copy
lies nearer to training's rows than the frame itself does. In a symmetric or grey scene that happens
by chance, so a mistake counts only if it also shows clearly in the bundle's recorded frames.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from latentcache._util.types import Array, Json
from latentcache.bundle.run.encoding import ObservationEncoder, RawFrame
from latentcache.bundle.run.preflight.finding import Cause, Finding

Frames = Mapping[str, Array]
"""The frames of one moment, by camera."""

_BLANK_RANGE = 32
"""A frame is blank if no channel varies by more than this, which allows for a sensor's noise."""
_RIDGE = 0.003
"""A direction is discounted if it holds more than this fraction of the variance of the rows."""
_CLEARNESS = 1.5
"""The least ratio of mean to standard deviation in a mistake's effect on the recorded frames."""
_COLOUR_DEVIATIONS = 3
"""Recorded frames are clearly red or blue if their mean redness is this many deviations from 0."""
_FEWEST_FRAMES, _FEW_EPISODES = 5, 8
_NEARER = 0.995
"""A correction must leave less than this fraction of the distance, which rounding does not."""


@dataclass(frozen=True)
class _Mistake:
    cause: Cause
    description: str
    """The rest of a sentence that begins with the camera's name, and the remedy."""
    index: tuple[slice, ...] = ()
    """What makes the mistake in a frame, and also undoes it."""
    other: str | None = None
    """For a swap, the camera whose frame takes this one's place."""

    def finding(self, camera: str) -> Finding:
        return Finding(camera, self.cause, f"{camera} {self.description}")


_BGR = _Mistake("bgr", "looks like BGR, and must be RGB. Give frame[..., ::-1].", np.s_[:, :, ::-1])
_ORIENTATIONS = (
    _Mistake("upside_down", "looks upside down. Give frame[::-1].", np.s_[::-1, :]),
    _Mistake("upside_down", "looks upside down. Give frame[::-1, ::-1].", np.s_[::-1, ::-1]),
    _Mistake("mirrored", "looks mirrored. Give frame[:, ::-1].", np.s_[:, ::-1]),
)
_COMBINATIONS = [(_BGR,), *((m,) for m in _ORIENTATIONS), *((_BGR, m) for m in _ORIENTATIONS)]


def is_blank(frame: Array) -> bool:
    """Return whether a frame is all of one colour."""
    # A few rows settle it for most frames. Reducing the rows first is much faster than all at once.
    parts = frame[:: max(len(frame) // 4, 1)], frame
    return all((part.max(0).max(0) - part.min(0).min(0)).max() <= _BLANK_RANGE for part in parts)


def blank_finding(camera: str, frame: Array) -> Finding:
    colour = frame.mean((0, 1)).round().astype(int).tolist()
    remedy = "Check that the camera is connected, uncovered and has finished starting."
    return Finding(camera, "blank", f"{camera} is blank, all near the colour {colour}. {remedy}")


class CameraCheck:
    """Compares frames with training's. `reference` is the `cameras` of `save/reference.py`."""

    def __init__(self, encoder: ObservationEncoder, reference: Json, cases: Sequence[Json]) -> None:
        self._encoder, self._reference = encoder, reference
        keys = map(encoder.contract.keys.__getitem__, encoder.contract.offsets("window"))
        cameras = {key.input for key in keys if key.encoder}
        self._recorded = [_frames_of(case, cameras) for case in cases]
        self._episodes = [case.get("episode") for case in cases]
        self.cameras = [
            camera
            for camera in sorted(cameras)
            if 2 * sum(is_blank(frames[camera]) for frames in self._recorded) < len(cases)
        ]
        """The cameras of a step, except those that were often blank in training."""
        self.without_rows = [camera for camera in self.cameras if camera not in reference]
        """Those that can only be checked for being blank, as in a bundle of latentcache 0.1."""
        self._encoded: dict[tuple[str, ...], Array] = {}
        self._redness: dict[str, list[float]] = {}

    def find(self, frames: Frames) -> list[Finding]:
        """Return the mistakes in the frames of one observation."""
        findings = [blank_finding(c, frames[c]) for c in self.cameras if is_blank(frames[c])]
        usable = {c: frames[c] for c in self.cameras if c in self._reference}
        usable = {camera: frame for camera, frame in usable.items() if not is_blank(frame)}
        likeliest = {camera: self._likeliest(usable, camera) for camera in usable}
        misplaced = {camera for camera in usable if any(each.other for each in likeliest[camera])}
        return findings + [
            mistake.finding(camera)
            for camera, mistakes in likeliest.items()
            for mistake in mistakes
            if mistake.other in (None, *misplaced)  # It takes two cameras to make a swap.
        ]

    def _swaps(self, frames: Frames, camera: str) -> list[_Mistake]:
        """Return a swap with each other camera whose frames this one's encoder can take."""
        contract = self._encoder.contract
        key = contract.keys[self._reference[camera]["key"]]
        can_resize = contract.encoders[str(key.encoder)]["recipe"].get("size")
        remedy = "Check which device is given under which name."
        return [
            _Mistake("swapped", f"looks swapped: its view is given as {name}. {remedy}", other=name)
            for name, frame in frames.items()
            if name != camera and (can_resize or frame.shape == frames[camera].shape)
        ]

    def _likeliest(self, frames: Frames, camera: str) -> tuple[_Mistake, ...]:
        """Return the mistakes whose correction brings a frame nearest to training, if any does."""
        candidates = [*_COMBINATIONS, *((swap,) for swap in self._swaps(frames, camera))]
        if self._has_usual_colours(frames[camera], camera):
            candidates = [mistakes for mistakes in candidates if _BGR not in mistakes]
        copies = [_with_mistakes(frames, camera, mistakes) for mistakes in [(), *candidates]]
        own, *corrected = _distances(self._encode(camera, copies), self._reference[camera]["rows"])
        better = (candidates[at] for at in np.argsort(corrected) if corrected[at] < _NEARER * own)
        return next((each for each in better if all(self._is_visible(camera, m) for m in each)), ())

    def _has_usual_colours(self, frame: Array, camera: str) -> bool:
        """Return whether a frame is as red or as blue as all the recorded frames are.

        Latents of single patches change so much when an object moves that they can miss this.
        """
        if camera not in self._redness:
            self._redness[camera] = [_redness(frames[camera]) for frames in self._recorded]
        recorded = self._redness[camera]
        mean, margin = np.mean(recorded), _COLOUR_DEVIATIONS * np.std(recorded)
        return bool(abs(mean) > margin and _redness(frame) / mean > 0.5)

    def _is_visible(self, camera: str, mistake: _Mistake) -> bool:
        """Return whether a mistake clearly moves the recorded frames away from training's rows."""
        shown = [at for at, frames in enumerate(self._recorded) if not is_blank(frames[camera])]
        if len(shown) < _FEWEST_FRAMES:
            return False
        rows, episodes = (self._reference[camera][name] for name in ("rows", "episodes"))
        pairs = np.stack([self._recorded_rows(camera, each) for each in ((), (mistake,))], 1)
        effects = []  # For each frame, how much of the change in its row leads away from training.
        for episode, pair in ((self._episodes[at], pairs[at]) for at in shown):
            # A live frame has no rows of its own episode to be near to, so those are left out. Of a
            # few episodes, each may be the only one of its scene, and loses just its nearest rows.
            nearest = np.square(rows - pair[0]).sum(1).argsort()
            own = nearest[episodes[nearest] == episode][: len(rows) // _FEW_EPISODES]
            right, wrong = _distances(pair, np.delete(rows, own, 0))
            effects.append((wrong - right) / (np.square(pair[1] - pair[0]).sum() or 1))
        return bool(np.mean(effects) > _CLEARNESS * np.std(effects, ddof=1))

    def _recorded_rows(self, camera: str, mistakes: tuple[_Mistake, ...]) -> Array:
        """Return the rows of a camera's recorded frames, with these mistakes."""
        if (name := (camera, *(mistake.description for mistake in mistakes))) not in self._encoded:
            frames = [_with_mistakes(each, camera, mistakes) for each in self._recorded]
            self._encoded[name] = self._encode(camera, frames)
        return self._encoded[name]

    def _encode(self, camera: str, frames: Sequence[Array]) -> Array:
        """Return the values of each frame's row that the reference holds too."""
        key, positions = (self._reference[camera][name] for name in ("key", "positions"))
        encoded = self._encoder.encode([RawFrame({camera: frame}, [key]) for frame in frames])
        return np.stack([rows[key].cpu().double().numpy().ravel()[positions] for rows in encoded])


def _redness(frame: Array) -> float:
    """Return the mean of red minus blue, which has the opposite sign in a BGR frame."""
    return float(frame[..., 0].mean() - frame[..., -1].mean())


def _with_mistakes(frames: Frames, camera: str, mistakes: Sequence[_Mistake]) -> Array:
    """Return a camera's frame with these mistakes. If it had them already, that corrects it."""
    frame = frames[camera]
    for mistake in mistakes:
        frame = frames[mistake.other] if mistake.other else frame[mistake.index]
    return frame


def _frames_of(case: Json, cameras: set[str]) -> Frames:
    """Return a recorded frame of each camera. A step has only those that are read at its offset."""
    observations = [step["observation"] for step in case["steps"].values()]
    return {name: each[name] for each in observations for name in cameras & each.keys()}


def _distances(rows: Array, reference: Array) -> Array:
    """Return each row's squared distance from the mean of `reference`.

    It discounts the directions in which the reference itself varies, such as those of an arm's
    motion. This is a regularised Mahalanobis distance.
    """
    mean = reference.mean(0, dtype=float)
    centred, offsets = reference - mean, rows - mean
    products = centred @ centred.T
    products += (_RIDGE * products.trace() or 1) * np.eye(len(products))
    along = centred @ offsets.T
    return np.asarray(np.square(offsets).sum(1) - (along * np.linalg.solve(products, along)).sum(0))
