"""Loads a policy from a bundle.

The checksums are checked before any of the bundle's code runs, and the recording is replayed
before the policy is returned.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace

import torch
import yaml

from latentcache._util import text
from latentcache._util.types import Json, to_builtin
from latentcache._util.user_code import BundleImporter
from latentcache.bundle import directory, module_state, serialization
from latentcache.bundle.contract import Contract
from latentcache.bundle.directory import BundleDir, explain_damage
from latentcache.bundle.encoders import load_encoder
from latentcache.bundle.factory_call import FactoryCall
from latentcache.bundle.policy import PolicyCaller, explain_policy_failure
from latentcache.bundle.run.encoding import ObservationEncoder
from latentcache.bundle.run.preflight.guard import Checks
from latentcache.bundle.run.replay import ReplayResult, replay
from latentcache.bundle.run.rollout import LoadedPolicy
from latentcache.bundle.run.runner import Runner, RunOptions
from latentcache.encoders.devices import pick_device
from latentcache.errors import BundleError, EncoderError, UsageError
from latentcache.sampling.stats import Stats, exact_stats
from latentcache.store.tensorfile import TensorFile

_log = logging.getLogger(__name__)

_UNKNOWN_MODULE_REMEDY = "Install it or, if it is your own code, export with it in `files`"


def load_bundle(
    path: str | os.PathLike[str],
    *,
    trust_code: bool = False,
    device: str | torch.device = "auto",
    any_size: bool = False,
    any_range: bool = False,
    exec_n: int | None = None,
    ensemble: float | None = None,
    rename: Mapping[str, str | None] | None = None,
    envs: int | None = None,
    match_codec: bool = False,
    strict: bool = False,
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
        exec_n: How many actions of a chunk are executed before the policy is called again. The
            default is the number that the bundle was saved with, or 1 with `ensemble`.
        ensemble: The coefficient `m` of ACT's temporal ensemble, which ACT sets to 0.01. Each
            action is then the weighted mean of all that were predicted for its frame. The i-th
            oldest has the weight `exp(-m * i)`, so 0 weighs them equally, and a negative number
            favours the newest. By default only the newest chunk is used.
        rename: The dataset's name for each of the robot's names, such as `{"pixels": "top"}`. An
            entry of the observation that is renamed to None is ignored. By default the
            observation must use the dataset's names.
        envs: The number of environments of a vectorised simulator. Each has its own episode, and
            observations and actions get a first axis of this length. By default there is one
            environment, and no such axis.
        match_codec: Whether to compress and decode each frame before it is encoded, with the video
            codec that training's frames went through. `card["lossy"]` names that codec. By default
            frames are encoded as they are given.
        strict: Whether a finding, such as a BGR or frozen camera or an action far outside
            training's, raises `UsageError` before an action is returned. By default each finding
            is a warning, once. See `Runner.preflight`.

    Returns:
        A `Runner` that is ready for the first `step` of an episode.

    Raises:
        BundleError: If the bundle is damaged or has a newer format, if `trust_code` is false, or
            if the replay gives other latents or actions than were recorded.
        UsageError: If `path` is a set of several policies, or if the device or an option cannot
            be used.
        NotFoundError: If `rename` gives a name that the dataset does not have.

    Example:
        runner = lc.load_bundle("ship", trust_code=True)
        frame = np.random.randint(0, 256, (96, 96, 3), np.uint8)  # A camera gives this.
        action = runner.step({"top": frame})
    """
    options = RunOptions(
        any_size=any_size,
        any_range=any_range,
        exec_n=exec_n,
        ensemble=ensemble,
        rename={} if rename is None else to_builtin(rename),
        envs=envs,
        match_codec=match_codec,
        strict=strict,
    )
    return Runner(load_policy(path, trust_code=trust_code, device=device), options)


def load_policy(
    path: str | os.PathLike[str], *, trust_code: bool, device: str | torch.device
) -> LoadedPolicy:
    """Check, load and replay a policy as `load_bundle` does. Many runners can share the result."""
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
    return load_and_replay(bundle, labels[0], device)[0]


def load_and_replay(
    bundle: BundleDir, label: str, device: str | torch.device
) -> tuple[LoadedPolicy, ReplayResult]:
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
            policy = _build_policy(bundle, label, contract, stats, device)
            recording = serialization.read(bundle.path(f"{label}/{directory.RECORDING}"))
            card = yaml.safe_load(bundle.path(f"{label}/{directory.CARD}").read_bytes())
            encoder = ObservationEncoder(contract, encoders)
            checks = Checks(encoder, ranges, recording)
            codings = recording.get("reference", {}).get("codings")
            loaded = LoadedPolicy(encoder, policy, ranges, card, checks, codings)
            result = replay(recording, loaded)
            return replace(loaded, policy=_without_magnification(policy)), result
    except (BundleError, EncoderError) as error:
        if module := _missing_module(error):
            command = bundle.install_command(module)
            remedy = f"Run `{command}`" if command else _UNKNOWN_MODULE_REMEDY
            raise BundleError(
                f"{label} needs the library {module}, which is not installed here. {remedy}."
            ) from error
        changes = bundle.version_changes()
        hint = f"\nThese changed since the export:{text.bullets(changes)}" if changes else ""
        raise BundleError(f"{label}: {error}{hint}") from error


def _missing_module(error: BaseException | None) -> str | None:
    """Return the top-level module whose absence caused an error, if one did."""
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    name = error.name if isinstance(error, ModuleNotFoundError) else None
    # A name with a dot is one of the bundle's own, or a part of a library that is installed.
    return name if name and "." not in name else None


def _build_policy(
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


def _without_magnification(policy: PolicyCaller) -> PolicyCaller:
    """Return the policy with statistics that do not magnify an input that never varied.

    latentcache 0.1 stored a standard deviation of 1e-6 for such a dimension. The recording was made
    with that, and for the target it is right: the action then stays at its only value.
    """
    inputs = {field.name for field in policy.contract.input_fields()}
    stats = {n: Stats(s.mean, s.std) if n in inputs else s for n, s in policy.stats.items()}
    return replace(policy, stats=stats)


def _read_statistics(file: TensorFile, contract: Contract) -> tuple[dict[str, Stats], Json]:
    """Return the statistics of each normalised field, and the range of each column.

    Missing statistics are an error. They must never silently turn the normalisation off.
    """
    fields = {f.name for f in (*contract.input_fields(), *contract.target) if f.normalized}
    columns = [name for name, key in contract.keys.items() if key.kind == "column"]

    def read(prefix: str, *names: str) -> Json:
        return {name: file.read(f"{prefix}/{name}") for name in names}

    try:
        stats = {name: exact_stats(**read(f"fields/{name}", "mean", "std")) for name in fields}
        return stats, {name: read(f"columns/{name}", "low", "mean", "high") for name in columns}
    except KeyError as error:
        raise BundleError(
            f"Its statistics lack {error}, and hold {text.listing(file.specs)}. Export it again."
        ) from None
