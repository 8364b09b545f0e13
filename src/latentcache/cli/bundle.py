"""The commands that export policies, and check what was exported."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from cyclopts import App

import latentcache as lc
from latentcache.cli import output
from latentcache.cli.app import JsonFlag, app

bundle = App("bundle", help="Export policies for the robot, or check a bundle.", sort_key=6.5)
app.command(bundle)


@bundle.command
def build(
    set_file: Path,
    /,
    *,
    out: Path,
    runner_config: Path | None = None,
    allow_pickle: bool = False,
    write_pickles: bool = False,
    trust_code: bool = False,
    json: JsonFlag = False,
) -> int:
    """Export the runs of a set file as one comparison set, and prove it in a fresh process.

    Parameters
    ----------
    set_file
        The YAML file that lists the runs. The code that it names is run.
    out
        The set's folder. An earlier set there is replaced once the new one has passed.
    runner_config
        The YAML file that each policy's runner.yaml starts from.
    allow_pickle
        Read pickled snapshots, which can run any code.
    write_pickles
        Also write policy.pt and encoder.pt, for runners that load those.
    trust_code
        Run the encoder code that a run's cache names.
    """
    with redirect_stdout(sys.stderr):
        report = lc.build_bundle(
            set_file,
            out,
            runner_config=runner_config,
            allow_pickle=allow_pickle,
            write_pickles=write_pickles,
            trust_code=trust_code,
        )
    return output.finish(report, output.bundle, json)


@bundle.command
def check(
    dir: Path, /, *, trust_code: bool = False, device: str = "auto", json: JsonFlag = False
) -> int:
    """Check every file, and compare the policies. Exits 1 if anything is not as exported.

    Parameters
    ----------
    dir
        A bundle, or one policy's folder in it.
    trust_code
        Run the bundle's code: replay recorded pixels to latents to actions, and time a step.
    device
        cpu, cuda, cuda:1 or mps. Default: the fastest there is.
    """
    report = lc.check_bundle(dir, trust_code=trust_code, device=device)
    return output.finish(report, output.bundle, json)
