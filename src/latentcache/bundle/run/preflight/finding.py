"""What the checks of a robot's input report."""

from dataclasses import dataclass
from typing import Literal

Cause = Literal["bgr", "upside_down", "mirrored", "swapped", "blank", "frozen", "out_of_range"]


@dataclass(frozen=True)
class Finding:
    """A likely mistake in a robot's input, or in an action. `Runner.preflight` returns a list.

    Example:
        runner = lc.load_bundle("ship", trust_code=True)
        [finding] = runner.preflight({"top": np.zeros((96, 96, 3), np.uint8)})
        assert (finding.input, finding.cause) == ("observation.images.top", "blank")
    """

    input: str
    """The dataset's full name for the camera or the column. It may be a column of actions."""
    cause: Cause
    """One of `"bgr"`, `"upside_down"`, `"mirrored"`, `"swapped"`, `"blank"` and `"out_of_range"`.
    In `Runner.findings`, it may also be `"frozen"`."""
    message: str
    """What was seen and what to do about it, in whole sentences. `str(finding)` gives it too."""
    env: int | None = None
    """The number of the environment, for a runner that was loaded with `envs`."""

    def __str__(self) -> str:
        return self.message
