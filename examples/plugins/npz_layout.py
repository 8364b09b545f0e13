"""One `.npz` file for each episode, with an array for each key of frame latents."""

from pathlib import Path
from typing import Any

import numpy as np

from latentcache.errors import UsageError
from latentcache.layouts.context import ExportContext


def write(context: ExportContext, out: Path) -> None:
    positions = context.current()
    latents = [each for each in context.latents if each.stream.kind == "frames"]
    if not latents:
        raise UsageError("episode-npz holds latents of frames. Encode some, or name another key.")
    blocks = {each.key: context.blocks(each, positions, "float32") for each in latents}
    with context.stage(out, positions, name=context.suffix) as stage:
        for number in context.snapshot.numbers[positions]:
            arrays: dict[str, Any] = {key: next(rows) for key, rows in blocks.items()}
            name = f"episode_{number}{context.suffix}.npz"
            with stage.file(name) as temporary, temporary.open("wb") as file:
                np.savez(file, **arrays)
