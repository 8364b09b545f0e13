"""`bundle build`: several training runs as one labelled comparison set."""

import contextlib
import copy
import os
from collections.abc import Collection, Mapping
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
from latentcache.bundle.save.staging import require_replaceable
from latentcache.bundle.save.writer import Options, Writer, writing
from latentcache.bundle.sets import checkpoints
from latentcache.bundle.sets.checkpoints import write_for_older_runners
from latentcache.bundle.sets.data import describe_run
from latentcache.bundle.sets.set_file import Run, RunConfig, SetFile, naming, read_set
from latentcache.errors import BundleError, UsageError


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
    """Export the runs of a set file. The options are those of `latentcache bundle build`.

    It works in the set file's folder, which that file's paths are relative to.
    """
    file, out = absolute(set_file), absolute(out)
    base = absolute(runner_config) if runner_config else None
    if not os.path.isfile(file):
        raise UsageError(f"There is no set file {file}. Check the path.")
    require_replaceable(out.resolve())
    with contextlib.chdir(file.parent):
        listed = read_set(file, base)
        for run in listed.runs:
            checkpoints.require_readable(run.snapshot, allow_pickle=allow_pickle)
        with writing(out) as writer:
            for run in listed.runs:
                with naming(f"{file}, run {run.recipe}"):
                    _add_run(writer, run, listed, write_pickles, trust_code, progress=progress)
    return writer.report


def _add_run(
    writer: Writer, run: Run, listed: SetFile, pickles: bool, trust_code: bool, *, progress: bool
) -> None:
    entry = run.entry
    shared = ("build", "args", "call", "files", "ignore", "output", "exec_n", "action_hz")
    given = {name: getattr(entry, name) for name in shared}
    options = Options(
        **given, hold=entry.stride, source=entry.dataset, trust_code=trust_code or not entry.cache
    )
    code = writer.add_code(options)
    main = code.blueprint.maker.partition(":")[0]
    snapshot = checkpoints.read_checkpoint(run.snapshot, code.runtime, main)
    if not isinstance(policy := snapshot.model, nn.Module):
        weights, policy = policy, writer.make(code)
        module_state.restore(policy, weights)
        _require_stored_statistics(entry, weights)
    _require_expected(entry, policy)
    description, held_out = describe_run(entry, policy, writer.scratch, progress=progress)
    label = f"{run.recipe}_e{snapshot.epoch + 1:04d}"
    provenance = {
        "recipe": run.recipe,
        "source": _portable(run.snapshot),
        "source_sha256": snapshot.sha256,
        "epoch_index": snapshot.epoch,
        "completed_epochs": snapshot.epoch + 1,
        "wandb_run_id": snapshot.wandb_run_id,
    }
    written = {name: getattr(entry, name) for name in ("views", "feature_key", "stride")}
    exported, card = writer.add_policy(
        label,
        policy,
        code,
        description,
        options,
        held_out=held_out,
        provenance=provenance | (description.provenance() if entry.cache else {}),
        card={name: value for name, value in written.items() if value},
    )
    if not card["action_hz"]:
        raise UsageError("its dataset has no timestamps and states no rate. Give `action_hz`.")
    home = writer.root / label
    config = _runner_config(listed.runner_config, card, str(PurePosixPath(listed.robot_dir, label)))
    (home / "runner.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    if run.config is not None:
        (home / "training_config.yaml").write_bytes(run.config)
    if pickles:
        write_for_older_runners(home, exported, description.samples, code.runtime)


def _require_stored_statistics(entry: RunConfig, weights: Collection[str]) -> None:
    scales = (scale for scale in entry.normalize.values() if isinstance(scale, dict))
    for name in (name for scale in scales for name in scale.values() if isinstance(name, str)):
        if name not in weights:
            raise BundleError(
                f"the snapshot is a state_dict, with no statistics in {name!r}. Give them as "
                "numbers, or save the whole module."
            )


def _require_expected(entry: RunConfig, policy: nn.Module) -> None:
    for path, expected in entry.expect.items():
        found: Any = module_state.attribute(policy, str(path))
        found = found.tolist() if isinstance(found, torch.Tensor | np.ndarray) else found
        if (list(found) if isinstance(found, tuple) else found) != expected:
            raise BundleError(
                f"the policy's {path} is {found!r}, and {expected!r} is expected. Check that the "
                "snapshot and the config are of one run."
            )


def _portable(snapshot: Path) -> str:
    """From the set file's folder, or if it lies elsewhere, by its last components."""
    inside = Path(os.path.relpath(snapshot))
    return Path(*snapshot.parts[1:][-3:]).as_posix() if ".." in inside.parts else inside.as_posix()


def _runner_config(base: Mapping[str, object], card: Json, folder: str) -> Json:
    config: Json = copy.deepcopy(dict(base))
    hz = card["action_hz"]
    own = {
        "policy": {"ckpt_dir": folder, "chunk": card["chunk"], "exec_n": card["exec_n"]},
        "action": {"hz": hz, "preview_time": 1 / hz} if hz else {},
        "cameras": {"wrist": len(card["views"]) > 1},
    }
    for section, values in own.items():
        if not isinstance(given := config.get(section) or {}, dict):
            raise UsageError(f"The runner config's `{section}` is {given!r}. Make it a mapping.")
        config[section] = given | values
    return config
