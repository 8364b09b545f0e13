"""The public function `build_bundle`, which exports the runs of a set file as one bundle."""

import contextlib
import copy
import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
import yaml
from torch import nn

from latentcache._util.paths import absolute
from latentcache._util.types import Json
from latentcache.bundle import module_state
from latentcache.bundle.check import BundleReport
from latentcache.bundle.save.options import SaveOptions
from latentcache.bundle.save.staging import require_replaceable
from latentcache.bundle.save.writer import BundleWriter, writing_bundle
from latentcache.bundle.sets import checkpoints
from latentcache.bundle.sets.data import describe_run
from latentcache.bundle.sets.set_file import RunConfig, SetFile, TrainingRun, errors_in, read_set
from latentcache.errors import BundleError, UsageError

_SAVE_KEYS = ("build", "args", "call", "files", "ignore", "output", "exec_n", "action_hz")
"""The keys of a run that mean the same as in `save_bundle`."""
_CARD_KEYS = ("views", "feature_key", "stride")
"""The keys of a run that go into its card as the user wrote them."""


def build_bundle(
    set_file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    runner_config: str | os.PathLike[str] | None = None,
    allow_pickle: bool = False,
    write_pickles: bool = False,
    trust_code: bool = False,
    progress: bool = True,
) -> BundleReport:
    """Export the training runs that a set file lists as one comparison set.

    A set is a bundle with a folder `<run>_e<completed epochs>` for each policy. The runs need not
    have been trained on a cache. As with `save_bundle`, the set is replayed in a fresh process
    before it replaces an earlier one. While this function runs, the working folder of the process
    is the set file's folder.

    Args:
        set_file: The YAML file that lists the runs, as docs/sets.md explains. The paths in it are
            relative to its folder, and the code that it names is run.
        out: The set's folder. It must be new, empty, or an earlier bundle.
        runner_config: Your robot program's YAML config, from which each policy's `runner.yaml` is
            made. The default is the set file's `runner_config`, if it has one.
        allow_pickle: Whether to read checkpoints that are pickles, as those of `torch.save` are.
            Reading a pickle can run any code, so by default only `.safetensors` files are read.
        write_pickles: Whether to also write each policy's whole modules as `policy.pt` and
            `encoder.pt`, for robot programs that load those. By default a set holds no pickle.
        trust_code: Whether to run an encoder's factory that only a run's cache names. By default
            that is refused.
        progress: Whether to show progress while episodes are encoded for runs without a cache.

    Returns:
        The `BundleReport` of the new set, with an entry in `policies` for each run.

    Raises:
        UsageError: If the set file cannot be read, or has a key or a value that cannot be used.
        BundleError: If a checkpoint is missing, cannot be read or needs `allow_pickle`, or if a
            policy fails one of the checks of `save_bundle`.
        LatentCacheError: Another subclass if a run's dataset, cache or encoder cannot be used.

    Example:
        report = lc.build_bundle("set.yaml", "comparison", allow_pickle=True, progress=False)
        for policy in report.policies:
            print(policy["label"], policy["held_out"])
    """
    file, out = absolute(set_file), absolute(out)
    runner_config = absolute(runner_config) if runner_config else None
    if not os.path.isfile(file):
        raise UsageError(f"There is no set file {file}. Check the path.")
    require_replaceable(out.resolve())
    with contextlib.chdir(file.parent):
        content = read_set(file, runner_config)
        for run in content.runs:
            checkpoints.require_allowed(run.checkpoint, allow_pickle=allow_pickle)
        with writing_bundle(out) as writer:
            for run in content.runs:
                with errors_in(f"{file}, run {run.name}"):
                    label, card = _add_run(writer, run, write_pickles, trust_code, progress)
                    _write_runner_config(writer.root / label, card, content)
    return writer.report


def _add_run(
    writer: BundleWriter, run: TrainingRun, write_pickles: bool, trust_code: bool, progress: bool
) -> tuple[str, Json]:
    """Load a run's checkpoint and write its policy's folder. Return its label and its card."""
    config = run.config
    options = SaveOptions(
        **{name: getattr(config, name) for name in _SAVE_KEYS},
        encoder_build=config.encoder_build,
        source=config.dataset,
        # Without a cache, the set file itself names the encoder's code.
        trust_code=trust_code or not config.cache,
        hold=config.stride,
        card={name: getattr(config, name) for name in _CARD_KEYS if getattr(config, name)},
    )
    code = writer.add_code(options)
    main_module = code.factory.maker.partition(":")[0]
    checkpoint = checkpoints.read_checkpoint(run.checkpoint, code.importer, main_module)
    if isinstance(checkpoint.model, nn.Module):
        module = checkpoint.model
    else:
        module = writer.build_module(code)
        module_state.restore(module, checkpoint.model)
        _require_stored_statistics(config, checkpoint.model)
    _require_expected(config, module)
    data = describe_run(config, module, writer.scratch, progress=progress)
    label = f"{run.name}_e{checkpoint.epoch + 1:04d}"
    origin = {
        "recipe": run.name,
        "source": _portable_path(run.checkpoint),
        "source_sha256": checkpoint.sha256,
        "epoch_index": checkpoint.epoch,
        "completed_epochs": checkpoint.epoch + 1,
        "wandb_run_id": checkpoint.wandb_run_id,
        **(data.provenance() if config.cache else {}),
    }
    policy, card = writer.add_policy(label, module, code, data, origin)
    if not card["action_hz"]:
        raise UsageError("its dataset has no timestamps and states no rate. Give `action_hz`.")
    folder = writer.root / label
    if run.hydra_yaml is not None:
        (folder / "training_config.yaml").write_bytes(run.hydra_yaml)
    if write_pickles:
        checkpoints.write_pickles(folder, policy, data.samples, code.importer)
    return label, card


def _require_stored_statistics(config: RunConfig, state_dict: Collection[str]) -> None:
    """Raise if `normalize` names an attribute that would only have its untrained value."""
    entries = (entry for entry in config.normalize.values() if isinstance(entry, dict))
    for name in (value for entry in entries for value in entry.values() if isinstance(value, str)):
        if name not in state_dict:
            raise BundleError(
                f"the snapshot is a state_dict, with no statistics in {name!r}. Give them as "
                "numbers, or save the whole module."
            )


def _require_expected(config: RunConfig, policy: nn.Module) -> None:
    """Raise if an attribute of the policy differs from its value in the run's `expect`."""
    for path, expected in config.expect.items():
        found: Any = module_state.get_attribute(policy, str(path))
        found = found.tolist() if isinstance(found, torch.Tensor | np.ndarray) else found
        if (list(found) if isinstance(found, tuple) else found) != expected:
            raise BundleError(
                f"the policy's {path} is {found!r}, and {expected!r} is expected. Check that the "
                "snapshot and the config are of one run."
            )


def _portable_path(file: Path) -> str:
    """Return a path relative to the set file's folder or, from outside it, the last three parts."""
    relative = Path(os.path.relpath(file))
    return (Path(*file.parts[1:][-3:]) if ".." in relative.parts else relative).as_posix()


def _write_runner_config(folder: Path, card: Json, set_file: SetFile) -> None:
    """Write a policy's `runner.yaml`: the robot program's config, with its entries filled in."""
    config = copy.deepcopy(set_file.runner_config)
    on_robot = str(PurePosixPath(set_file.robot_dir, folder.name))
    sections = {
        "policy": {"ckpt_dir": on_robot, "chunk": card["chunk"], "exec_n": card["exec_n"]},
        "action": {"hz": card["action_hz"], "preview_time": 1 / card["action_hz"]},
        "cameras": {"wrist": len(card["views"]) > 1},
    }
    for section, values in sections.items():
        if not isinstance(given := config.get(section) or {}, dict):
            raise UsageError(f"The runner config's `{section}` is {given!r}. Make it a mapping.")
        config[section] = given | values
    (folder / "runner.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
