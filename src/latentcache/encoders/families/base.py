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
    """How much of its input a model turns into one latent, as `Family.geometry` returns it.

    Example:
        from latentcache.encoders import Geometry

        # Wan 2.1 turns 1 + 4k frames of 256x256 pixels into 1 + k latents of 32x32.
        geometry = Geometry(pixels=8, frames=4)
    """

    pixels: int = 1
    """The number of pixels for each latent along one side of a frame. `encode` refuses frames
    whose sides are not multiples of it. The default of 1 allows any size."""
    frames: int | None = None
    """The number of frames for each latent of a causal video model, after a first latent of one
    frame. Leave it None, the default, for every other model."""


class Family(Protocol):
    """Describes and loads the checkpoints of one `model_type`.

    Subclass it, set `kinds`, and write `load`. The other methods have defaults. Import torch
    only inside `load`, because `latentcache status` calls the others and must start quickly.

    Example:
        from latentcache.encoders import Family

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

        Args:
            checkpoint: The model's folder.
            settings: The options of `encode`, after `defaults` has filled them in.

        Returns:
            A module that is called as a user's own encoder is: frames are float RGB `[N, 3, H, W]`
            in 0..1, and it returns a tensor `[N, ...]` or a dict of them. There are two
            exceptions. A causal video model also gets a list, empty at the start of a clip, in
            which to keep its state between chunks. A model of samples gets each image as a uint8
            array `[3, H, W]`. These two must return a single tensor.
        """

    def defaults(self, checkpoint: Checkpoint, settings: Settings) -> Settings:
        """Fill in the options that the user left open. By default, nothing is filled in.

        The options `pool`, `prompt`, `max_tokens` and `text_padding` are accepted only if this
        method gives them a default.

        Args:
            checkpoint: The model's folder.
            settings: The user's options, with None for each one that is left to the model.

        Returns:
            A copy of `settings` with the model's own choices, as `dataclasses.replace` makes it.

        Raises:
            UsageError: If an option has a value that the model cannot use.
        """
        return settings

    def identity(self, checkpoint: Checkpoint, kind: Kind, digests: DigestCache) -> Json:
        """Identify everything in the checkpoint's files that affects the output.

        The default covers the weights and `config.json`. If `load` reads another file, add
        `digests.file(path)` for it.

        Args:
            checkpoint: The model's folder.
            kind: The kind of input that is encoded, which is one of `kinds`.
            digests: A cache of file digests, so that unchanged files are read only once.

        Returns:
            JSON entries for the recipe. A change to them makes existing caches stale.
        """
        return checkpoint.identity(digests)

    def geometry(self, checkpoint: Checkpoint) -> Geometry:
        """Say how many pixels and frames the model turns into one latent.

        Args:
            checkpoint: The model's folder.

        Returns:
            The model's `Geometry`. The default allows frames of any size, and is not causal.
        """
        return Geometry()

    def count_layers(self, checkpoint: Checkpoint, kind: Kind) -> int:
        """Say how many layers `--layer` can choose from.

        `load` then gets `settings.layer`, from 1 up to this number, or None for the model's final
        output. This is called only if the user gives `--layer`, so it may import torch.

        Args:
            checkpoint: The model's folder.
            kind: The kind of input that is encoded, which is one of `kinds`.

        Returns:
            The number of layers. With the default of 0, `--layer` is refused.
        """
        return 0

    def text_encoder(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Find the text model that comes with a video model.

        If there is one, the task texts are encoded too, by `load` with the kind "texts".

        Args:
            checkpoint: The video model's folder.

        Returns:
            The text model's checkpoint, or None if there is none, which is the default.
        """
        return None
