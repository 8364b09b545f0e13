"""Replays a bundle's recording, to check that its policy acts as it did in training.

The replay checks each stage in order: the encoders' canaries, the latents of the recorded frames,
and the actions. `save/recording.py` describes the recording.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from latentcache._util.types import Json
from latentcache.bundle.action_error import action_error, action_tolerance
from latentcache.bundle.columns import ObservationKind
from latentcache.bundle.run.encoding import ObservationEncoder, RawFrame
from latentcache.bundle.run.history import InputHistory, stack
from latentcache.bundle.run.observations import ObservationChecker
from latentcache.bundle.run.rollout import LoadedPolicy
from latentcache.encoders import compare
from latentcache.encoders.canary import Canary, CanaryOutput
from latentcache.encoders.precision import lowest
from latentcache.errors import BundleError

_AMPLIFICATION = 20
"""The factor by which a head or a policy may magnify the rounding error of its latents."""
_LARGEST_TOLERANCE = 0.25
"""No larger error is put down to rounding. A result of all zeros has an error of 1."""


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
    policy, cases = loaded.policy, recording["cases"]
    _require_canaries(recording["canaries"], loaded.encoder)
    limits = _latent_tolerances(loaded.encoder)
    result = ReplayResult(cases[0])
    from_rows, from_pixels = [], []
    for case in cases:
        cached, live = _histories(case, loaded)
        for key, error in _row_errors(live, cached):
            if key in limits:  # The other keys are columns, which are not encoded.
                _require_close(f"{key}, from its recorded input,", "the cache", error, limits[key])
                result.latent_error = max(result.latent_error, error)
        from_rows.append(stack([cached.sample(case["frame"])]))
        from_pixels.append(stack([live.sample(case["frame"])]))
    if any(case["draws_noise"] for case in cases) and policy.device.type != recording["device"]:
        return result  # The same seed gives other noise on another kind of device.
    # An autocast for CUDA does nothing on a CPU, so either machine may have been the less exact.
    precision = lowest(recording.get("precision"), policy.observe_precision(from_rows[0]))
    own = action_tolerance(precision, cases)
    stages = {
        "cached rows": (from_rows, own),
        "pixels": (from_pixels, _magnified(own, max(limits.values(), default=0))),
    }
    for origin, (batches, limit) in stages.items():
        # The last error is that of the whole pipeline, from pixels to actions.
        result.action_error = error = action_error(
            [policy.act_seeded(b)[0] for b in batches], cases
        )
        _require_close(f"The action from recorded {origin}", "the trained one", error, limit)
    return result


def _histories(case: Json, loaded: LoadedPolicy) -> tuple[InputHistory, InputHistory]:
    """Return one history with the rows that the cache held, and one with them encoded afresh."""
    checker = ObservationChecker(loaded.contract, loaded.ranges, any_size=True, any_range=True)

    def raw(step: Json, kind: ObservationKind) -> RawFrame:
        return RawFrame(checker.check(step["observation"], step["rows"], kind), step["rows"])

    steps, cached, live = case["steps"], InputHistory(loaded.policy), InputHistory(loaded.policy)
    cached.frames = {at: step["rows"] for at, step in steps.items()}
    cached.goal, cached.text = case["goal"]["rows"], case["text"]
    # Each frame is encoded alone, as on the robot.
    live.frames = {at: loaded.encoder.encode([raw(steps[at], "window")])[0] for at in steps}
    [live.goal] = loaded.encoder.encode([raw(case["goal"], "goal")])
    live.text = loaded.encoder.encode_task(case["task"])
    live.task = cached.task = case["task"]
    return cached, live


def _magnified(own: float, inherited: float) -> float:
    """Return the tolerance of a model, given its own and that of its input."""
    return min(own + _AMPLIFICATION * inherited, _LARGEST_TOLERANCE)


def _require_canaries(recorded: Mapping[str, CanaryOutput], encoder: ObservationEncoder) -> None:
    """Raise unless each encoder reproduces the canaries that the cache stored, by key."""
    canaries = {name: Canary(loaded) for name, loaded in encoder.encoders.items()}
    for name, stored in recorded.items():
        key = encoder.contract.keys[name]
        canary = canaries[str(key.encoder)]
        error = canary.error(stored, *key.canary_input)
        if error > canary.tolerance(key.canary_input[0]):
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
            own = encoder.encoders[key.encoder].rounding_error(key.canary_input[0])
            limits[name] = _magnified(own, limits[key.parent] if key.parent else 0)
    return limits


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
