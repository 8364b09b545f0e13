"""Replays a bundle's recording, to check that its policy acts as it did in training.

The replay checks each stage in order: the encoders' canaries, the latents of the recorded frames,
and the actions. `save/recording.py` describes the recording.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from latentcache._util.types import Json
from latentcache.bundle.run.encoding import FrameRows, ObservationEncoder, RawFrame
from latentcache.bundle.run.history import InputHistory
from latentcache.bundle.run.observations import ObservationChecker
from latentcache.bundle.run.rollout import LoadedPolicy
from latentcache.encoders import compare
from latentcache.encoders.canary import Canary, CanaryOutput
from latentcache.errors import BundleError

# The relative error that another device can cause in an action, even from the same latents.
_ACTION_TOLERANCE, _HALF_PRECISION_ACTION_TOLERANCE = 1e-4, 0.05
_AMPLIFICATION = 20
"""The factor by which a head or a policy may magnify the rounding error of its latents."""


@dataclass
class ReplayResult:
    """The largest relative errors of a replay that passed."""

    first_case: Json
    """The first recorded sample, whose observations can be used to time the runner."""
    latent_error: float = 0.0
    action_error: float | None = None
    """The error of the actions from recorded frames, or None if no actions were compared."""


def replay(recording: Json, loaded: LoadedPolicy) -> ReplayResult:
    """Recompute the recording, and raise `BundleError` at the first stage that differs."""
    encoder, policy = loaded.encoder, loaded.policy
    _require_canaries(recording["canaries"], encoder)
    limits = _latent_tolerances(encoder)
    from_rows = _ACTION_TOLERANCE if policy.exact else _HALF_PRECISION_ACTION_TOLERANCE
    from_pixels = from_rows + _AMPLIFICATION * max(limits.values(), default=0)
    result = ReplayResult(recording["cases"][0])
    for case in recording["cases"]:
        # One history gets the rows that the cache held, and the other encodes them afresh.
        cached, live = InputHistory(policy), InputHistory(policy)
        cached.frames = {at: step["rows"] for at, step in case["steps"].items()}
        cached.goal, cached.text = case["goal"]["rows"], case["text"]
        live.frames = {at: _encode_step(loaded, step) for at, step in case["steps"].items()}
        live.goal = _encode_step(loaded, case["goal"])
        live.text = encoder.encode_task(case["task"])
        for key, error in _row_errors(live, cached):
            if key in limits:  # The other keys are columns, which are not encoded.
                _require_close(f"{key}, from its recorded input,", "the cache", error, limits[key])
                result.latent_error = max(result.latent_error, error)
        if case["draws_noise"] and policy.device.type != recording["device"]:
            continue  # The same seed gives other noise on another kind of device.
        stages = ("cached rows", cached, from_rows), ("pixels", live, from_pixels)
        for origin, history, limit in stages:
            actions = policy.act_seeded(history.batch(case["frame"]))[0]
            error = compare.relative_error(actions, case["actions"])
            _require_close(f"The action from recorded {origin}", "the trained one", error, limit)
        # The last error is that of the whole pipeline, from pixels to actions.
        result.action_error = max(result.action_error or 0, error)
    return result


def _require_canaries(recorded: Mapping[str, CanaryOutput], encoder: ObservationEncoder) -> None:
    """Raise unless each encoder reproduces the canaries that the cache stored, by key."""
    canaries = {name: Canary(loaded) for name, loaded in encoder.encoders.items()}
    for name, stored in recorded.items():
        key = encoder.contract.keys[name]
        error = canaries[str(key.encoder)].error(stored, *key.canary_input)
        exact = encoder.encoders[str(key.encoder)].exact
        if error > (compare.CANARY_TOLERANCE if exact else compare.HALF_PRECISION_CANARY_TOLERANCE):
            raise BundleError(
                f"The encoder {key.encoder!r} is not the one that made the cache: its output for "
                f"fixed input differs by a relative error of {error:.2g}. Its weights, code, "
                "resize or a library has changed. Restore that, or export again."
            )


def _latent_tolerances(encoder: ObservationEncoder) -> dict[str, float]:
    """Return the relative error that rounding can explain, for each encoded key."""
    limits: dict[str, float] = {}
    for name, key in encoder.contract.keys.items():  # A parent comes before its head.
        if key.encoder:
            loaded = encoder.encoders[key.encoder]
            inherited = _AMPLIFICATION * limits[key.parent] if key.parent else 0
            limits[name] = compare.rounding_error(loaded.settings, exact=loaded.exact) + inherited
    return limits


def _encode_step(loaded: LoadedPolicy, step: Json) -> FrameRows:
    """Compute the rows of a recorded step or goal from its observation."""
    checker = ObservationChecker(loaded.contract, loaded.ranges, any_size=True, any_range=True)
    arrays = checker.check(step["observation"], step["rows"])
    return loaded.encoder.encode([RawFrame(arrays, step["rows"])])[0]


def _row_errors(live: InputHistory, cached: InputHistory) -> Iterator[tuple[str, float]]:
    """Yield the key and the relative error of every row in the frames, the goal and the task."""
    found_rows = [*live.frames.values(), live.goal, live.text]
    expected_rows = [*cached.frames.values(), cached.goal, cached.text]
    for found, expected in zip(found_rows, expected_rows, strict=True):
        for key in expected:
            pair = (rows[key].cpu().double().numpy() for rows in (found, expected))
            yield key, compare.relative_error(*pair)


def _require_close(what: str, expected: str, error: float, limit: float) -> None:
    if error > limit:
        raise BundleError(
            f"{what} differs from {expected} by a relative error of {error:.2g}, where rounding "
            f"allows {limit:.2g}. The code, the statistics, a library, or state that was not "
            "carried is not as in training. Restore that, or export again."
        )
