"""Loads a policy from a bundle, and replays its recording to check that it acts as in training.

The checksums are checked before any of the bundle's code runs. The replay then checks each stage
in order: the encoders' canaries, the latents of the recorded frames, and the actions.
`save/recording.py` describes the recording.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
import yaml

from latentcache._util import text
from latentcache._util.types import Json
from latentcache._util.user_code import BundleImporter
from latentcache.bundle import directory, module_state, serialization
from latentcache.bundle.contract import Contract
from latentcache.bundle.directory import BundleDir, explain_damage
from latentcache.bundle.encoders import load_encoder
from latentcache.bundle.factory_call import FactoryCall
from latentcache.bundle.policy import PolicyCaller, explain_policy_failure
from latentcache.bundle.run.observations import FrameRows, ObservationEncoder
from latentcache.bundle.run.runner import InputHistory, Runner
from latentcache.encoders import compare
from latentcache.encoders.canary import Canary, CanaryOutput
from latentcache.encoders.devices import pick_device
from latentcache.errors import BundleError, EncoderError, UsageError
from latentcache.sampling.stats import Stats
from latentcache.store.tensorfile import TensorFile

_log = logging.getLogger(__name__)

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


def load_bundle(
    path: str | os.PathLike[str],
    *,
    trust_code: bool = False,
    device: str | torch.device = "auto",
    any_size: bool = False,
    any_range: bool = False,
) -> Runner:
    """Load a policy from a bundle, and check that it acts as it did when it was saved.

    The files are checked against their checksums first. Then the policy and its encoders are
    built from the bundle's own code, and the recorded frames are replayed through them. This needs
    no network, no cache and no training repository.

    Args:
        path: The bundle's folder. For a comparison set, give the folder of one policy in it.
        trust_code: Must be true, to confirm that the bundle's code may run. Checksums show that a
            bundle is intact, and not who wrote it. With the default, loading is refused.
        device: Where the encoders and the policy run, such as `"cpu"`, `"cuda:1"` or `"mps"`. The
            default, `"auto"`, picks the fastest that there is.
        any_size: Whether to accept frames of another size than in training. They are then resized
            as the training frames were, so the encoder must have been given a size. By default
            they are refused.
        any_range: Whether to accept values that look like mistakes: a frame whose brightest value
            is 1, or a column with a value over ten times larger than any in training. By default
            they are refused.

    Returns:
        A `Runner` that is ready for the first `step` of an episode.

    Raises:
        BundleError: If the bundle is damaged or has a newer format, if `trust_code` is false, or
            if the replay gives other latents or actions than were recorded.
        UsageError: If `path` is a set of several policies, or if the device cannot be used.

    Example:
        runner = lc.load_bundle("ship", trust_code=True)
        action = runner.step({"top": np.zeros((96, 96, 3), np.uint8)})
    """
    bundle = BundleDir(path)
    bundle.require_intact()
    if len(labels := bundle.labels()) > 1:
        raise UsageError(
            f"{bundle.root} is a set. Load one of its folders: {text.listing(labels)}."
        )
    if not trust_code:
        raise BundleError(
            f"Loading {bundle.root} runs the code in it. Its checksums hold, but do not say who "
            "wrote it. If you trust that, pass trust_code=True."
        )
    return load_and_replay(bundle, labels[0], device, any_size=any_size, any_range=any_range)[0]


def load_and_replay(
    bundle: BundleDir, label: str, device: str | torch.device, *, any_size: bool, any_range: bool
) -> tuple[Runner, ReplayResult]:
    """Load and replay one policy. This runs the bundle's code, so check the checksums first."""
    device = pick_device(device)
    _log.info("Loading and replaying %s on %s", bundle.root / label, device)
    try:
        with explain_damage(bundle.root / label):
            contract = Contract.from_json(bundle.read_json(f"{label}/{directory.CONTRACT}"))
            statistics = TensorFile(bundle.path(f"{label}/{directory.STATISTICS}"))
            stats, ranges = _read_statistics(statistics, contract)
            entries = contract.encoders
            encoders = {name: load_encoder(entries[name], bundle.root, device) for name in entries}
            encoder = ObservationEncoder(contract, encoders, ranges, any_size, any_range)
            policy = _load_policy(bundle, label, contract, stats, device)
            recording = serialization.read(bundle.path(f"{label}/{directory.RECORDING}"))
            card = yaml.safe_load(bundle.path(f"{label}/{directory.CARD}").read_bytes())
            return Runner(encoder, policy, card), _replay(recording, encoder, policy)
    except (BundleError, EncoderError) as error:
        changes = bundle.version_changes()
        hint = f"\nThese changed since the export:{text.bullets(changes)}" if changes else ""
        raise BundleError(f"{label}: {error}{hint}") from error


def _load_policy(
    bundle: BundleDir, label: str, contract: Contract, stats: dict[str, Stats], device: torch.device
) -> PolicyCaller:
    """Build the policy from the bundle's source, and restore its trained state."""
    importer = BundleImporter(bundle.root / directory.RUNTIME)
    factory = FactoryCall(**contract.policy)
    with explain_policy_failure(f"Making the policy {factory.maker}"):
        module = factory.run(importer, bundle.root)
        call = importer.find(contract.call) if contract.call else None
    state = serialization.read(bundle.path(f"{label}/{directory.WEIGHTS}"), device)
    module_state.restore(module, state)
    return PolicyCaller(module.eval(), call, contract, stats, device)


def _read_statistics(file: TensorFile, contract: Contract) -> tuple[dict[str, Stats], Json]:
    """Return the statistics of each normalised field, and the range of each column.

    Missing statistics are an error. They must never silently turn the normalisation off.
    """
    fields = {f.name for f in (*contract.input_fields(), *contract.target) if f.normalized}
    columns = [name for name, key in contract.keys.items() if key.kind == "column"]

    def read(prefix: str, *names: str) -> Json:
        return {name: file.read(f"{prefix}/{name}") for name in names}

    try:
        stats = {name: Stats(**read(f"fields/{name}", "mean", "std")) for name in fields}
        return stats, {name: read(f"columns/{name}", "low", "mean", "high") for name in columns}
    except KeyError as error:
        raise BundleError(
            f"Its statistics lack {error}, and hold {text.listing(file.specs)}. Export it again."
        ) from None


def _replay(recording: Json, encoder: ObservationEncoder, policy: PolicyCaller) -> ReplayResult:
    """Recompute the recording, and raise `BundleError` at the first stage that differs."""
    encoder = replace(encoder, any_size=True, any_range=True)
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
        live.frames = {at: _encode_step(encoder, step) for at, step in case["steps"].items()}
        live.goal = _encode_step(encoder, case["goal"])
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


def _encode_step(encoder: ObservationEncoder, step: Json) -> FrameRows:
    """Compute the rows of a recorded step or goal from its observation."""
    return encoder.encode(encoder.validate(step["observation"], step["rows"]), step["rows"])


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
