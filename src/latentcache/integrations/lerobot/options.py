"""What `latentcache lerobot-train` is asked to do, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from latentcache._util import text
from latentcache.errors import UsageError


@dataclass(frozen=True)
class Options:
    """The command's arguments. Its `--help` explains each."""

    cache: str | Path
    flags: Sequence[str]
    frames: bool = False
    freeze: bool = False
    frozen: str | None = None
    name: str | None = None
    replace: bool = False
    prune: bool = False

    def __post_init__(self) -> None:
        if self.frames and (self.freeze or self.frozen):
            raise UsageError(
                "--frames caches pixels and leaves the policy as it is, so --freeze and --frozen "
                "do not apply. Give either --frames or those."
            )

    def command(self) -> list[str | None]:
        """Write the command that asks for the same. None stands for the cache's path."""
        own = {"frames": self.frames, "freeze": self.freeze, "frozen": self.frozen}
        own |= {"as": self.name, "replace": self.replace, "prune": self.prune}
        return ["latentcache", "lerobot-train", "--cache", None, *text.flags(own), *self.flags]


@dataclass(frozen=True)
class Comparison:
    """How one training step from the cache compares with the same step from real pixels."""

    loss_error: float
    """The relative error of the loss."""
    gradient_error: float
    """The relative error of all gradients, taken as one vector."""
    stock_seconds: float
    cached_seconds: float


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """What one process of a finished run did, besides training."""

    cache: str
    output_dir: str
    rank: int
    keys: list[str]
    """The keys of the cache that the run read."""
    encoded_frames: int
    """The number of frames that this process added to the cache, summed over the cameras. For a
    policy that encodes clips, it is the number of clips."""
    fill_seconds: float
    comparison: Comparison | None
    """None with `--frames` for a compiled or sharded policy, where only samples are compared."""
