"""The kinds of streams and encoders, and the options that a stream keeps for its kind.

Both the store and the encoders use these types, and neither may import the other. The strings and
keys are part of the cache format.
"""

from typing import Any, Literal, TypedDict

StreamKind = Literal["frames", "clips", "texts", "samples"]
"""What a stream's rows belong to. A copied column has the kind "frames"."""
Kind = Literal[StreamKind, "rows"]
"""What an encoder takes as input. A head takes "rows": the cached rows of another stream."""


class Reads(TypedDict, total=False):
    """How a stream's encoder reads an episode. Only the keys that apply are present."""

    size: list[int]
    """The height and width for this camera, if they differ from the recipe's."""
    stride: int
    """The number of source frames from one frame of a clip to the next."""
    window: int
    """The number of frames in each clip, if segments are divided into clips of one length."""
    clip_step: int
    """The number of source frames from one clip's start to the next, if the user has chosen it."""
    tile: list[str]
    """The cameras whose frames are joined side by side, from left to right."""
    padded: bool
    """Whether clips are a trainer's samples, of which every frame has one. They ignore segments,
    repeat an episode's last frame to fill their window, and may tile cameras of any heights."""
    step: int
    """The number of frames behind each latent after the first, for a causal video encoder."""
    prompt: str
    """The template that turns a sample's labels into a vision-language model's prompt."""
    fields: list[str]
    """The labels that a user's own model reads, if it names them."""
    example: dict[str, Any]
    """The number of `images` and the `labels` of the real sample that the canary imitates."""
    row: list[int]
    """The shape of one row of a head's parent."""


class Parent(TypedDict):
    """The cached rows that a head takes as input."""

    stream: str
    tensor: str
    lineages: dict[str, str]
    """The lineage of the parent and of each of its own ancestors, by stream name."""
