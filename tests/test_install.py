"""The package works when installed, away from its checkout."""

import json
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import latentcache as lc

ROOT = Path(__file__).parent.parent


def call(*words, cwd):
    return subprocess.run(list(map(str, words)), cwd=cwd, check=True, stdout=subprocess.PIPE).stdout


@pytest.fixture(params=["wheel", "git"])
def requirement(request, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if request.param == "wheel":
        call(sys.executable, "-m", "build", "--wheel", cwd=project)
        return next(project.glob("dist/*.whl"))
    for command in (
        "init -q",
        "add .",
        "-c user.name=test -c user.email=t@example.com commit -qm.",
    ):
        call("git", *command.split(), cwd=project)
    return f"git+{project.as_uri()}"


def encode_with(environment, dataset, factory):
    command = environment / "bin/latentcache", "encode", dataset, "cache", "--encoder", factory
    return json.loads(call(*command, "--json", cwd=environment))["encoded"]


def replay_with(environment, bundle):
    """With the hub's cache empty, and the hub switched off."""
    offline = (
        "env",
        f"HF_HOME={environment}/hub",
        f"HF_HUB_CACHE={environment}/hub",
        "HF_HUB_OFFLINE=1",
    )
    command = *offline, environment / "bin/latentcache", "bundle", "check", bundle, "--trust-code"
    report = json.loads(call(*command, "--json", cwd=environment))
    return report["ok"] and report["replayed"]


@pytest.mark.processes
def test_an_installed_copy_encodes_and_replays(requirement, tmp_path, dataset, factory):
    """Dependencies are borrowed from this environment, which keeps the test quick."""
    fresh = tmp_path / "venv"
    call(sys.executable, "-m", "venv", fresh, cwd=tmp_path)
    call(fresh / "bin/pip", "install", "--no-deps", requirement, cwd=tmp_path)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(fresh)}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    assert encode_with(fresh, dataset, factory) == 4
    assert replay_with(fresh, ROOT / "tests/data/bundle-1")
    where = call(fresh / "bin/python", "-c", "import latentcache; print(latentcache)", cwd=fresh)
    assert str(packages) in where.decode()


@pytest.mark.slow
def test_the_declared_dependencies_are_enough(requirement, tmp_path, dataset, lab):
    fresh = tmp_path / "venv"
    call(sys.executable, "-m", "venv", fresh, cwd=tmp_path)
    call(fresh / "bin/pip", "install", "-c", ROOT / "constraints.txt", requirement, cwd=tmp_path)

    assert encode_with(fresh, dataset, "facebook/dinov2-small") == 4
    lab.encode("facebook/dinov2-small", name="dino", size=28, pool="cls")
    lab.prepare({"z": lc.Window("dino/top"), "a": lc.Window("action")})
    lab.save()
    shutil.rmtree(lab.repo)
    assert replay_with(fresh, lab.out)
