"""The interface between latentcache and one family of pretrained models."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from latentcache._util.hashing import DigestCache
from latentcache._util.kinds import Kind
from latentcache._util.types import Json
from latentcache.encoders.checkpoint import Checkpoint
from latentcache.encoders.settings import Settings

if TYPE_CHECKING:
    from torch import nn


class Geometry(NamedTuple):
    """How much of its input a model turns into one latent."""

    pixels: int = 1
    """The pixels for each latent along a side. A frame's sides must be multiples of this."""
    frames: int | None = None
    """The frames for each latent of a causal video model, after a first latent of one frame.
    It is None for every other model."""


class Family(Protocol):
    """Describes and loads the checkpoints of one `model_type`.

    Subclass it, set `kinds`, and write `load`. The other methods have defaults. Import torch
    only inside `load`, because `latentcache status` calls the others and must start quickly.

    Example:
        class Pixels(Family):
            kinds = ("frames",)

            def load(self, checkpoint, settings):
                from torch import nn

                return nn.Sequential(nn.AdaptiveAvgPool2d(checkpoint.config["grid"]), nn.Flatten())
    """

    kinds: tuple[Kind, ...]
    """The kinds of input that the model can take, with the usual one first."""

    def load(self, checkpoint: Checkpoint, settings: Settings) -> "nn.Module":
        """Load the model on the CPU, for input of the kind `settings.kind`.

        The module is called as a user's own encoder is: frames are float RGB `[N, 3, H, W]` in
        0..1, and it returns a tensor `[N, ...]` or a dict of them. There are two exceptions. A
        causal video model also gets a list, empty at the start of a clip, in which to keep its
        state between chunks. A model of samples gets each image as a uint8 array `[3, H, W]`.
        """

    def defaults(self, checkpoint: Checkpoint, settings: Settings) -> Settings:
        """Return `settings` with the model's own choices in place of those that are None.

        Raise `UsageError` for a value that the model cannot use. The options `pool`, `prompt`,
        `max_tokens` and `text_padding` are accepted only if this method gives them a default.
        """
        return settings

    def identity(self, checkpoint: Checkpoint, kind: Kind, digests: DigestCache) -> Json:
        """Return all that the checkpoint's files contribute to the output, for the recipe.

        The default covers the weights and `config.json`. If `load` reads another file, add
        `digests.file(path)` for it. A change to this result makes existing caches stale.
        """
        return checkpoint.identity(digests)

    def geometry(self, checkpoint: Checkpoint) -> Geometry:
        """Return the pixels and frames for each latent. By default, frames may have any size."""
        return Geometry()

    def text_encoder(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Return the text model that comes with a video model, or by default None.

        If there is one, the task texts are encoded too, by `load` with the kind "texts".
        """
        return None
