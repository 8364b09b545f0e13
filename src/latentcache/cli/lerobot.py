"""The command `lerobot-train`, which runs LeRobot's trainer on a cache."""

from collections.abc import Iterator
from typing import Annotated, Any

from cyclopts import Parameter

from latentcache._util.progress import say
from latentcache.cli.app import START, command


def _describe(result: Any) -> Iterator[str]:
    if result.rank == 0:
        yield f"Trained from {result.cache}. LeRobot's output is in {result.output_dir}."


@command(_describe, START)
def lerobot_train(
    *flags: Annotated[str, Parameter(allow_leading_hyphen=True)],
    cache: str,
    frames: bool = False,
    freeze: bool = False,
    frozen: str | None = None,
    name: Annotated[str | None, Parameter("--as")] = None,
    replace: bool = False,
    prune: bool = False,
) -> object:
    """Run LeRobot's trainer, with cached rows in place of video decoding and frozen vision.

    The command fills the cache or brings it up to date, checks on one batch that the cache gives
    the same loss and gradients as real pixels do, and then trains. The checkpoints are LeRobot's
    own.

    Args:
        flags: Any flags of lerobot-train, which are passed on unchanged. `lerobot-train --help`
            lists them.
        cache: The cache's folder, which is created if it does not exist. The rows of a cache that
            was pushed are fetched if you give its URL.
        frames: Cache decoded frames in place of latents. This works for any policy, also if it
            trains its vision or augments its images, and takes far more disk space.
        freeze: Freeze the ResNet of ACT or Diffusion, or the module that --frozen names. This
            changes what is trained.
        frozen: The path from the policy to its frozen method or module, such as model.backbone.
            SmolVLA, pi0, pi05, ACT and Diffusion need none.
        name: The name of the rows in the cache. The default is the policy's type, or frames. Give
            another to keep the latents of two sets of weights in one cache.
        replace: Encode everything again if the cache holds other weights or another dataset.
        prune: Remove the episodes that are no longer in the dataset.

    Example:
        latentcache lerobot-train --cache cache --config_path=train_config.json
    """
    from latentcache.integrations.lerobot import Options, train

    options = Options(cache, flags, frames, freeze, frozen, name, replace, prune)
    return train(options, say=say)
