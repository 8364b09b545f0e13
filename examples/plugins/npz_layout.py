"""One `.npz` file for each episode, with an array for each latent key."""

from pathlib import Path

import numpy as np

from latentcache.layouts.context import ExportContext


def write(context: ExportContext, out: Path) -> None:
    positions = context.everything
    blocks = {each.key: context.blocks(each, positions, "float32") for each in context.latents}
    with context.stage(out, positions) as stage:
        for number in context.snapshot.numbers:
            name = f"episode_{number}{context.suffix}.npz"
            with stage.file(name) as temporary, temporary.open("wb") as file:
                np.savez(file, **{key: next(rows) for key, rows in blocks.items()})
