"""The commands that export policies and check the result: `bundle build` and `bundle check`."""

from pathlib import Path

from cyclopts import App

import latentcache as lc
from latentcache.cli import output
from latentcache.cli.app import SHIP, app, command

bundle = App(
    "bundle",
    help="Export policies for the robot, or check a bundle.",
    help_epilogue="Example:\n    latentcache bundle check ship --trust-code",
    group=SHIP,
)
app.command(bundle)


@command(output.bundle, None, bundle)
def build(
    set_file: Path,
    /,
    *,
    out: Path,
    runner_config: Path | None = None,
    allow_pickle: bool = False,
    write_pickles: bool = False,
    trust_code: bool = False,
) -> object:
    """Export the training runs in a set file as one comparison set.

    The set is loaded and replayed in a new process before it is put in place.

    Args:
        set_file: The YAML file that lists the runs. The code that it names is run.
        out: The folder to write. An earlier set there is replaced once the new one has passed.
        runner_config: The YAML file that each policy's runner.yaml is based on.
        allow_pickle: Allow reading pickled checkpoints, which can run any code.
        write_pickles: Also write policy.pt and encoder.pt, for runners that load those files.
        trust_code: Allow running the encoder's code at the path that a run's cache records.

    Example:
        latentcache bundle build set.yaml --out comparison --allow-pickle
    """
    return lc.build_bundle(
        set_file,
        out,
        runner_config=runner_config,
        allow_pickle=allow_pickle,
        write_pickles=write_pickles,
        trust_code=trust_code,
    )


@command(output.bundle, None, bundle)
def check(dir: Path, /, *, trust_code: bool = False, device: str = "auto") -> object:
    """Check every file in a bundle, and list its policies side by side.

    The exit status is 1 if anything differs from what was exported.

    Args:
        dir: A bundle's folder, or the folder of one policy in it.
        trust_code: Also run the bundle's code: replay its recorded frames through the encoder and
            the policy, and time a step.
        device: The device to replay on, such as cpu, cuda, cuda:1 or mps. The default is the
            fastest one that is present.

    Example:
        latentcache bundle check ship --trust-code
    """
    return lc.check_bundle(dir, trust_code=trust_code, device=device)
