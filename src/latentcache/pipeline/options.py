"""The options of `encode`.

To add one, declare it here, or in `RecipeOptions` if it changes the latents. Its annotation names
its group in `--help`. The keyword of `lc.encode`, the flag, both help texts and the command that a
job records follow from that. `Build`, `Request` and each `Worker` can read it from their `options`.
"""

import ast
import functools
import inspect
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Union

from latentcache._util import text
from latentcache.encoders.settings import CLIPS, ENCODER, RecipeOptions, Settings, parse_sizes
from latentcache.errors import UsageError, require_whole

if TYPE_CHECKING:
    import torch

SOURCE, HARDWARE, UPDATING = "The dataset", "Devices and workers", "Updating a cache"
_NOT_PLAIN_FLAGS = {"name", "args", "source_args", "cameras", "shard"}
"""`Request.command` writes these itself, except `shard`: the command without it finishes a job."""


@dataclass(frozen=True, kw_only=True)
class EncodeOptions(RecipeOptions):
    """All options of `encode`, as the user gives them."""

    name: Annotated[str | None, ENCODER] = None
    """The encoder's name in the cache, with which its keys begin. The default is the last part of
    the model's name or folder, or the factory's name."""
    args: Annotated[Mapping[str, Any] | None, ENCODER] = None
    """Keyword arguments for the factory. If an argument names a file or folder, its content
    becomes part of the recipe."""
    source_args: Annotated[Mapping[str, Any] | None, SOURCE] = None
    """Options for the dataset's reader, such as `images=frame_paths`. The cache remembers each
    one until it is given the value None."""
    cameras: Annotated[str | Sequence[str] | None, SOURCE] = None
    """The cameras to encode, such as `top,wrist`. The default is all of them."""
    fps: Annotated[float | None, CLIPS] = None
    """Choose the stride that comes closest to this many frames a second."""
    episodes: Annotated[str | int | slice | Iterable[int] | None, SOURCE] = None
    """The episodes to encode: the dataset's own numbers, ranges that exclude their end, or the
    names of its splits, as in `0:50` or `3,7,20:`. The default is all of them."""
    skip_bad: Annotated[bool, SOURCE] = False
    """Leave out episodes that cannot be read or encoded, and record them in the cache. Without
    this, a bad episode stops the job."""
    batch_size: Annotated[int | None, HARDWARE] = None
    """The number of frames, texts or samples in a batch. The default depends on the device and
    the size of the frames."""
    device: Annotated[Union[str, "torch.device"], HARDWARE] = "auto"
    """The device to encode on, such as `cpu`, `cuda`, `cuda:1` or `mps`. The default is the
    fastest one that is present."""
    threads: Annotated[int | None, HARDWARE] = None
    """The number of threads that decode and resize frames in each worker. By default, the cores
    are divided among the workers."""
    workers: Annotated[int | None, HARDWARE] = None
    """Encode in this many child processes. The default is one for each GPU if there are several,
    and otherwise none."""
    shard: Annotated[str | tuple[int, int] | None, HARDWARE] = None
    """Encode only partition I of N, counted from 0, as in `3/16`. The last of the N jobs to finish
    publishes the cache. Under torchrun, give `auto`."""
    ray: Annotated[str | None, HARDWARE] = None
    """Encode on a Ray cluster: `HOST:PORT`, `auto` for one that is already running, or `local` to
    start one on this machine."""
    dry_run: Annotated[bool, UPDATING] = False
    """Report what would be encoded and why, with the disk space and time that it would take, and
    write nothing."""
    replace: Annotated[bool, UPDATING] = False
    """Allow a changed recipe, or another dataset, to replace what the cache holds."""
    prune: Annotated[bool, UPDATING] = False
    """Remove the episodes that are no longer in the dataset."""
    progress: bool = True
    """Show progress on stderr."""

    def __post_init__(self) -> None:
        self.settings()
        if self.tile and self.cameras:
            raise UsageError("--tile names the cameras to encode. Leave out --cameras.")
        require_whole(1, batch_size=self.batch_size, threads=self.threads, workers=self.workers)
        if sum(option is not None for option in (self.workers, self.shard, self.ray)) > 1:
            raise UsageError(
                "--workers, --shard and --ray are three ways to share the work. Give one."
            )
        if self.ray is not None and not (isinstance(self.ray, str) and self.ray):
            raise UsageError(f"ray cannot be {self.ray!r}. Give HOST:PORT, auto or local.")

    def settings(self) -> Settings:
        """Check the options that change the latents, and return them for the encoder."""
        given = {field.name: getattr(self, field.name) for field in fields(RecipeOptions)}
        given |= {"kind": self.kind or "frames", "size": parse_sizes(self.size).get("")}
        given |= {"rotate": self.rotate or None, "variants": self.variants or None}
        return Settings(**given)

    def flags(self, *, runtime: bool) -> list[str]:
        """Write the options of this class that differ from their defaults, in the order above.

        `runtime` chooses between the `HARDWARE` options, which change no row, and all the others.
        """
        chosen, words = self.non_default(), []
        for field in fields(self)[len(fields(RecipeOptions)) :]:
            groups = getattr(field.type, "__metadata__", ())  # Without a group, there is no flag.
            if groups and (HARDWARE in groups) == runtime and field.name not in _NOT_PLAIN_FLAGS:
                words += text.flags({field.name: chosen.get(field.name)})
        return words


@functools.cache
def option_docs() -> dict[str, str]:
    """Return each option's docstring on one line. Python keeps these only in the source code."""
    docs = dict.fromkeys((field.name for field in fields(EncodeOptions)), "")
    with suppress(OSError):  # A frozen application has no source code.
        for options in (RecipeOptions, EncodeOptions):
            module: Any = ast.parse(inspect.getsource(sys.modules[options.__module__]))
            [body] = (n.body for n in module.body if getattr(n, "name", "") == options.__name__)
            for field, doc in itertools.pairwise(body):
                if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr):
                    docs[ast.unparse(field.target)] = " ".join(ast.literal_eval(doc.value).split())
    return docs
