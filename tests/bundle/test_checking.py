"""What `load_bundle` and `bundle check` catch."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import latentcache as lc
from support import flip_byte, tree


@pytest.fixture
def shipped(lab):
    lab.prepare()
    lab.save()
    return lab


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def sha256sum(folder):
    return subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=folder, capture_output=True)


def test_changed_missing_and_unexpected_files_are_told_apart(shipped, cli):
    assert sha256sum(shipped.out).returncode == cli("bundle", "check", shipped.out).code == 0
    flip_byte(shipped.out / "policy/policy.safetensors", -1)
    (shipped.out / "runtime/nets/layers.py").unlink()
    (shipped.out / "runtime/torch.py").write_text("raise SystemExit")

    found = cli("bundle", "check", shipped.out, "--trust-code", "--json")

    assert found.code == 1 and not found.json()["replayed"]
    assert [found.json()[kind] for kind in ("changed", "missing", "unexpected")] == [
        ["policy/policy.safetensors"],
        ["runtime/nets/layers.py"],
        ["runtime/torch.py"],
    ]
    assert [line for line in sha256sum(shipped.out).stdout.splitlines() if b"OK" not in line] == [
        b"policy/policy.safetensors: FAILED",
        b"runtime/nets/layers.py: FAILED open or read",
    ]
    assert "unexpected: runtime/torch.py" in cli("bundle", "check", shipped.out).out


def test_a_flipped_byte_in_any_file_or_an_added_file_stops_loading(shipped):
    for name in tree(shipped.out):
        flip_byte(shipped.out / name, 5)
        with pytest.raises(lc.BundleError, match="changed|garbled"):
            shipped.load()
        flip_byte(shipped.out / name, 5)
    (shipped.out / "notes.txt").touch()

    with pytest.raises(lc.BundleError, match="unexpected: notes.txt"):
        shipped.load()


def test_no_code_runs_without_trust_or_before_the_checksums(shipped, cli):
    witness = shipped.root / "ran"
    with (shipped.out / "runtime/policy.py").open("a") as file:
        file.write(f"open({str(witness)!r}, 'w').close()\n")
    with pytest.raises(lc.BundleError, match="changed: runtime/policy.py"):
        shipped.load()
    shipped.reseal()

    with pytest.raises(lc.BundleError, match="trust_code=True"):
        lc.load_bundle(shipped.out)
    assert cli("bundle", "check", shipped.out).code == 0 and not witness.exists()
    shipped.load()
    assert witness.exists()


def another_encoder(lab):
    [weights] = lab.out.glob("encoders/*/encoder.safetensors")
    flip_byte(weights, -1)


def another_resize(lab):
    def change(contract):
        contract["encoders"]["conv"]["recipe"]["interpolation"] = "bicubic"

    edit_json(lab.out / "policy/contract.json", change)


def edit_statistics(change):
    def edit(lab):
        file = lab.out / "policy/statistics.safetensors"
        save_file(change(load_file(file)), file)

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (another_encoder, "'conv' is not the one that made the cache"),
        (another_resize, "'conv' is not the one that made the cache"),
        (
            edit_statistics(lambda s: {n.replace("/a/", "/act/"): v for n, v in s.items()}),
            "statistics lack 'fields/a/mean'.*fields/act/mean",
        ),
        (
            edit_statistics(lambda s: s | {"fields/a/mean": s["fields/a/mean"] * 1.01}),
            "action from",
        ),
        (
            lambda lab: (lab.out / "runtime/nets/layers.py").write_text("squash = abs"),
            "action from recorded cached rows differs",
        ),
        (lambda lab: (lab.out / "policy/contract.json").write_text("{}"), "Cannot read"),
    ],
    ids=["encoder", "resize", "renamed statistics", "statistics", "code", "contract"],
)
def test_the_replay_catches_what_new_checksums_hide(edit, message, shipped, cli):
    edit(shipped)
    shipped.reseal()

    with pytest.raises(lc.BundleError, match=message):
        shipped.load()
    assert cli("bundle", "check", shipped.out, "--trust-code").code == 1


def test_a_failure_names_the_libraries_that_changed(shipped):
    edit_json(shipped.out / "bundle.json", lambda marker: marker["versions"].update(torch="1.0"))
    shipped.reseal()
    assert "torch 1.0 then" in lc.check_bundle(shipped.out, trust_code=True).notes[-1]

    another_resize(shipped)
    shipped.reseal()
    with pytest.raises(lc.BundleError, match="(?s)changed since the export.*torch 1.0 then"):
        shipped.load()


@pytest.mark.parametrize("where", ["sums", "absolute", "label", "encoder", "link"])
def test_a_path_that_leaves_the_bundle_is_refused(where, shipped, cli):
    outside = shutil.copytree(shipped.out, shipped.root / "outside")
    if where == "label":
        edit_json(
            shipped.out / "manifest.json", lambda rows: rows[0].update(label="../outside/policy")
        )
    elif where == "encoder":
        edit_json(
            shipped.out / "policy/contract.json",
            lambda contract: contract["encoders"]["conv"].update(folder="..\\outside"),
        )
    elif where == "link":
        (shipped.out / "runtime/policy.py").unlink()
        (shipped.out / "runtime/policy.py").symlink_to(outside / "runtime/policy.py")
    shipped.reseal()
    if name := {"sums": "../data.h5", "absolute": shipped.dataset}.get(where):
        with (shipped.out / "SHA256SUMS").open("a") as file:
            file.write(f"{'0' * 64}  {name}\n")

    with pytest.raises(lc.BundleError, match="leads out of the bundle"):
        shipped.load()
    assert "leads out" in cli("bundle", "check", shipped.out).err


def test_a_newer_format_and_a_folder_that_is_no_bundle_are_named(shipped, cli):
    edit_json(shipped.out / "bundle.json", lambda marker: marker.update(format=3))
    shipped.reseal()

    assert "format 3" in cli("bundle", "check", shipped.out).err
    assert "no SHA256SUMS" in cli("bundle", "check", shipped.repo).err


def test_a_slow_step_is_pointed_out_and_fails_nothing(lab, cli):
    lab.prepare()
    lab.save(action_hz=1e6)

    found = cli("bundle", "check", lab.out, "--trust-code")

    assert found.code == 0 and "policy is too slow here" in found.out and " ms" in found.out


ROBOT = """
import json, sys
import numpy as np
import nets.layers, policy
import latentcache as lc

runner = lc.load_bundle(sys.argv[1], trust_code=True)
action = runner.step({"top": np.load("frame.npy")})
import nets.layers, policy
print(json.dumps([action.tolist(), nets.layers.squash(1), policy.Head]))
"""


def test_a_moved_bundle_runs_beside_the_robots_own_packages_of_the_same_names(fresh_lab, cli):
    lab = fresh_lab
    lab.prepare()
    lab.save()
    expected, before = lab.load().step(lab.observation(0)), tree(lab.out)
    (robot := lab.root / "the robot/nets").mkdir(parents=True)
    (robot / "__init__.py").touch()
    (robot / "layers.py").write_text("def squash(x):\n    return 9 * x\n")
    (robot.parent / "policy.py").write_text("Head = 'its own'\n")
    np.save(robot.parent / "frame.npy", lab.observation(0)["top"])
    moved = shutil.move(lab.out, robot.parent / "bundle")
    for folder in (lab.repo, lab.root / "cache"):
        shutil.rmtree(folder)

    printed = subprocess.check_output([sys.executable, "-c", ROBOT, moved], cwd=robot.parent)

    assert json.loads(printed) == [pytest.approx(expected, 1e-5), 9, "its own"]
    assert tree(moved) == before


def test_a_crash_of_the_fresh_process_is_a_problem_and_checking_imports_no_torch(shipped):
    (shipped.out / "runtime/nets/layers.py").write_text("import os\nos._exit(7)\n")
    shipped.reseal()
    program = "import sys, latentcache as lc\n"
    program += (
        "print(lc.check_bundle(sys.argv[1], trust_code=True).problems, 'torch' in sys.modules)"
    )

    printed = subprocess.check_output([sys.executable, "-c", program, shipped.out], text=True)

    assert "ended with status 7" in printed and printed.endswith("False\n")
