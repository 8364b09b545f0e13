"""`bundle check`. It imports no torch, and runs a bundle's code only in another process."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import files_under
from latentcache._util.types import Json
from latentcache.bundle import checksums, directory
from latentcache.bundle.directory import Bundle, explain_damage

_PROGRAM = "import sys; sys.path.append({!r}); from {} import main; main()"


@dataclass(kw_only=True)
class BundleReport:
    path: str
    files: int
    bytes: int
    changed: list[str]
    missing: list[str]
    unexpected: list[str]
    policies: list[Json] = field(default_factory=list)
    """Each `label`, `bytes`, `encoder_bytes`, `action_hz`, `step_hz`, `dataset` and `held_out`
    score. After a replay, also `latent_error`, `action_error`, and `latency` in seconds."""
    replayed: bool = False
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


def check_bundle(
    path: str | os.PathLike[str], *, trust_code: bool = False, device: str = "auto"
) -> BundleReport:
    """Check every file. With `trust_code`, also replay and time each policy in a fresh process."""
    bundle = Bundle(path)
    report = inspect(bundle)
    if report.ok and trust_code:
        add_replay(report, bundle, device, timed=True)
    return report


def inspect(bundle: Bundle) -> BundleReport:
    with explain_damage(bundle.root):
        audit = checksums.audit(bundle.root)
        report = BundleReport(
            path=str(bundle.root),
            files=audit.listed,
            bytes=_size(bundle.root),
            changed=audit.changed,
            missing=audit.missing,
            unexpected=audit.unexpected,
            problems=audit.faults(),
        )
        if report.ok:
            report.policies = [_summary(bundle, label) for label in bundle.labels()]
    for policy in report.policies:
        if (score := policy["held_out"]) and score["error"] >= score["error_of_the_mean"]:
            report.notes.append(
                f"{policy['label']} does no better than the mean action. Check its `output` and "
                "its normalisation."
            )
    scores = ((p["held_out"], p["dataset"]) for p in report.policies if p["held_out"])
    grounds = {
        f"{text.listing(s['columns'])} in episodes {s['episodes']} of {n}" for s, n in scores
    }
    if len(grounds) > 1:
        report.notes.append(f"The errors are not comparable: {'; '.join(sorted(grounds))}.")
    return report


def add_replay(report: BundleReport, bundle: Bundle, device: str, *, timed: bool) -> None:
    labels, report.replayed = [policy["label"] for policy in report.policies], True
    results = try_in_fresh_process(str(bundle.root), labels, device, timed)
    for policy in report.policies:
        label, hz = policy["label"], policy["step_hz"]
        if problem := results[label].get("problem"):
            report.problems += [problem] * (problem not in report.problems)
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
    if changes := report.ok and bundle.version_changes():
        report.notes.append(f"These changed since the export: {'; '.join(changes)}.")


def try_in_fresh_process(root: str, labels: list[str], device: str, timed: bool) -> Json:
    """It starts in an empty folder, with the hubs' caches empty and the Hub switched off."""
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(["HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"], empty)
        answer, program = (
            Path(empty, "answer"),
            _PROGRAM.format(str(Path(__file__).parents[2]), f"{__package__}.run.check_process"),
        )
        done = subprocess.run(
            [sys.executable, "-c", program, json.dumps([root, labels, device, timed]), answer],
            cwd=empty,
            env=os.environ | caches | {"HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if answer.exists():
            return dict(json.loads(answer.read_bytes()))
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    problem = (
        f"The replay ended with status {done.returncode}{last and f' ({last})'}. Load the bundle "
        "in Python to see where."
    )
    return {label: {"problem": problem} for label in labels}


def _summary(bundle: Bundle, label: str) -> Json:
    contract, provenance = (
        bundle.read(f"{label}/{n}") for n in (directory.CONTRACT, directory.PROVENANCE)
    )
    encoders = {entry["folder"] for entry in contract["encoders"].values()}
    return {
        "label": label,
        "bytes": _size(bundle.path(f"{label}/{directory.WEIGHTS}")),
        "encoder_bytes": sum(_size(bundle.path(name)) for name in encoders),
        "action_hz": contract["action_hz"],
        "step_hz": contract["action_hz"] and contract["action_hz"] * contract["hold"],
        "dataset": provenance["dataset"],
        "held_out": provenance["held_out"],
    }


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in files_under(path) if file.is_file())
