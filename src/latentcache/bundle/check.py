"""Checks a bundle's files and replays its policies, for `check_bundle` and for every export.

This module imports no torch, and runs a bundle's code only in another process.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import files_under
from latentcache._util.types import Json
from latentcache.bundle import checksums
from latentcache.bundle.directory import CONTRACT, PROVENANCE, WEIGHTS, BundleDir, explain_damage

_log = logging.getLogger(__name__)

_PROGRAM = "import sys; sys.path.append({!r}); from {}.run.check_process import main; main()"
"""What the fresh process runs. The path lets it find a latentcache that is not installed."""
_MODEL_CACHES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")
_COMPILER_CACHES = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
"""These must lie where the bundle's code may read, since it may call `torch.compile`."""


@dataclass(kw_only=True)
class BundleReport:
    """What a check of a bundle found. `check_bundle`, `save_bundle` and `build_bundle` return it.

    Example:
        report = lc.check_bundle("ship")
        print(report.ok, report.problems)
        for policy in report.policies:
            print(policy["label"], policy["step_hz"])
    """

    path: str
    """The absolute path of the bundle's folder."""
    files: int
    """The number of files that `SHA256SUMS` lists."""
    bytes: int
    """The size of the whole bundle, in bytes."""
    changed: list[str]
    """The files that do not match their checksums, as paths relative to the bundle."""
    missing: list[str]
    """The files that `SHA256SUMS` lists, but that do not exist."""
    unexpected: list[str]
    """The files that exist, but that `SHA256SUMS` does not list. Python bytecode is left out."""
    policies: list[Json] = field(default_factory=list)
    """A dict for each policy. The list is empty if a file is changed, missing or unexpected.

    - `label`: the name of the policy's folder.
    - `bytes` and `encoder_bytes`: the sizes of its weights and of its encoders.
    - `action_hz` and `step_hz`: its actions and its calls of `Runner.step` per second, or None.
    - `dataset`: the name of the dataset that it was trained on.
    - `held_out`: its score on the held-out episodes, or None. The score has the `episodes`, the
      `columns` and the number of `samples`. Its `error` is the root mean square error of the first
      action, in the dataset's units, and `error_of_the_mean` is that of the mean action.

    A successful replay adds these:

    - `latent_error` and `action_error`: the largest relative errors against the recording.
      `action_error` is None if the policy draws noise, and was saved on another kind of device.
    - `latency`: the median seconds of a step that calls the policy. It is None unless the report
      comes from `check_bundle`.
    """
    replayed: bool = False
    """Whether the bundle's code was run on its recording."""
    notes: list[str] = field(default_factory=list)
    """Remarks that are not failures, such as that a policy is too slow on this machine."""
    problems: list[str] = field(default_factory=list)
    """A message for each file that differs, and for each replay that failed."""

    @property
    def ok(self) -> bool:
        """Whether the check found no problems."""
        return not self.problems


def check_bundle(
    path: str | os.PathLike[str], *, trust_code: bool = False, device: str = "auto"
) -> BundleReport:
    """Check that a bundle's files are intact and, optionally, that its policies act as recorded.

    A damaged file or a failed replay does not raise. It is listed in the report's `problems`.

    Args:
        path: The bundle's folder. Give the folder of one policy in a comparison set to report on
            that policy alone. The checksums of the whole set are still checked.
        trust_code: Whether to run the bundle's code. If true, and if the files are intact, each
            policy replays its recording in a fresh process, and its steps are timed. By default
            only the files are checked. Checksums do not show who wrote the code.
        device: The device for the replay, such as `"cpu"`, `"cuda:1"` or `"mps"`. The default,
            `"auto"`, picks the fastest that there is.

    Returns:
        A `BundleReport`, whose `ok` is true if no problem was found.

    Raises:
        BundleError: If `path` is not a bundle, has a newer format, or cannot be read.
        NotFoundError: If `path` is a folder in a bundle, but not that of a policy.

    Example:
        report = lc.check_bundle("ship", trust_code=True)
        assert report.ok, report.problems
        print(report.policies[0]["latency"])
    """
    bundle = BundleDir(path)
    report = check_files(bundle)
    if report.ok and trust_code:
        add_replay(report, bundle, device, for_export=False)
    return report


def check_files(bundle: BundleDir) -> BundleReport:
    """Check the checksums and, if they match, summarise each policy. No code is run."""
    root = bundle.root
    with explain_damage(root):
        audit = checksums.audit(root)
        report = BundleReport(
            path=str(root), bytes=_size(root), problems=audit.faults(), **audit._asdict()
        )
        if report.ok:
            report.policies = [_summary(bundle, label) for label in bundle.labels()]
    scored_on = set()
    for policy in report.policies:
        if score := policy["held_out"]:
            columns = text.listing(score["columns"])
            scored_on.add(f"{columns} in episodes {score['episodes']} of {policy['dataset']}")
            if score["error"] >= score["error_of_the_mean"]:
                report.notes.append(
                    f"{policy['label']} does no better than the mean action. Check its `output` "
                    "and its normalisation."
                )
    if len(scored_on) > 1:
        report.notes.append(f"The errors are not comparable: {'; '.join(sorted(scored_on))}.")
    return report


def add_replay(report: BundleReport, bundle: BundleDir, device: str, *, for_export: bool) -> None:
    """Replay the report's policies in a fresh process, and add the results to the report."""
    labels = [policy["label"] for policy in report.policies]
    _log.info("Replaying %s in a fresh process", text.listing(labels))
    results = try_in_fresh_process(str(bundle.root), labels, device, for_export)
    report.replayed = True
    for policy in report.policies:
        label, hz = policy["label"], policy["step_hz"]
        if problem := results[label].get("problem"):
            if problem not in report.problems:
                report.problems.append(problem)
            continue
        policy |= results[label]
        if policy["action_error"] is None:
            report.notes.append(
                f"{label} draws noise, which differs on this device from that of its export, so "
                "only its latents were compared."
            )
        if hz and (latency := policy["latency"] or 0) > 1 / hz:
            report.notes.append(
                f"{label} is too slow here: a step takes {1000 * latency:,.0f} ms, and {hz:g} Hz "
                f"leaves {1000 / hz:,.0f} ms."
            )
    if report.ok and (changes := bundle.version_changes()):
        report.notes.append(f"These changed since the export: {'; '.join(changes)}.")


def try_in_fresh_process(root: str, labels: list[str], device: str, for_export: bool) -> Json:
    """Return the result of `check_process.replay_all`, run in a new Python process.

    The process starts in an empty folder, with empty model caches and the Hugging Face Hub
    switched off, so that it cannot use anything that the robot would lack.
    """
    program = _PROGRAM.format(str(Path(__file__).parents[2]), __package__)
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(_MODEL_CACHES + _COMPILER_CACHES, empty)
        answer = Path(empty, "answer")
        process = subprocess.run(
            [sys.executable, "-c", program, json.dumps([root, labels, device, for_export]), answer],
            cwd=empty,
            env=os.environ | caches | {"HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if answer.exists():
            return dict(json.loads(answer.read_bytes()))
    last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    status = f"{process.returncode} ({last_line})" if last_line else process.returncode
    problem = f"The replay ended with status {status}. Load the bundle in Python to see where."
    return {label: {"problem": problem} for label in labels}


def _summary(bundle: BundleDir, label: str) -> Json:
    """Return a policy's entry in `BundleReport.policies`."""
    contract = bundle.read_json(f"{label}/{CONTRACT}")
    provenance = bundle.read_json(f"{label}/{PROVENANCE}")
    encoder_folders = {entry["folder"] for entry in contract["encoders"].values()}
    return {
        "label": label,
        "bytes": _size(bundle.path(f"{label}/{WEIGHTS}")),
        "encoder_bytes": sum(_size(bundle.path(name)) for name in encoder_folders),
        "action_hz": contract["action_hz"],
        "step_hz": contract["action_hz"] and contract["action_hz"] * contract["hold"],
        "dataset": provenance["dataset"],
        "held_out": provenance["held_out"],
    }


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in files_under(path) if file.is_file())
