"""The samples of several batches, and the chance that goes with each."""

from dataclasses import dataclass, field

from latentcache._util.types import Array
from latentcache.sampling import rng
from latentcache.sampling.row_store import RowStore


@dataclass(frozen=True, kw_only=True)
class RngContext:
    """Where some samples stand in a run. Chance depends on nothing else."""

    seed: int
    epoch: int
    positions: Array
    """Each sample's own."""
    batch_size: int
    """They are served this many at a time, which changes no draw."""
    size: float
    """Of an epoch. Infinite where positions do not come in order, and so tell no time."""

    def draw(self, purpose: str, word: int = 0) -> Array:
        """32 random bits for each sample."""
        return rng.draw(rng.keys(purpose, self.seed, self.epoch)[word], self.positions)

    def below(self, bounds: Array | int, purpose: str, word: int = 0) -> Array:
        """A uniform whole number below each bound."""
        scaled: Array = self.draw(purpose, word) * bounds
        scaled >>= 32
        return scaled

    def epochs(self) -> Array:
        """How long training has gone on."""
        return self.epoch + self.positions / self.size


@dataclass(frozen=True)
class SampleIndices:
    """Arrays of one length."""

    moment: RngContext
    blocks: Array
    """Positions in the episode table."""
    frames: Array
    clips: Array | None = None
    """Lines of the list of clips, where clips are the samples."""
    located: dict[RowStore, Array] = field(default_factory=dict)
    """Where each frame's row lies, for the fields that share a table."""
