"""The layout `swm-hdf5`: stable-worldmodel's flat HDF5 file, with latents instead of pixels."""

from pathlib import Path

import numpy as np

from latentcache.errors import UsageError, warn
from latentcache.layouts.context import ExportContext
from latentcache.store.tables import task_at


def write(context: ExportContext, out: Path) -> None:
    """Write the latents, columns and tasks to the file `out`, or to `latents.h5` in that folder."""
    import h5py

    snapshot, positions = context.snapshot, context.everything
    latents = [stored for stored in context.latents if stored.stream.kind in ("frames", "samples")]
    if not latents:
        raise UsageError("swm-hdf5 has a row for each frame. Encode frames, or name such a stream.")
    columns = [stored for stored in context.columns if stored.present.all()]
    for stored in context.columns:
        if stored not in columns:
            warn(f"The export leaves out {stored.key}, which only some episodes have.")
    if out.suffix not in (".h5", ".hdf5"):
        out /= "latents.h5"
    name, lengths = f"{out.stem}{context.suffix}{out.suffix}", snapshot.lengths
    offsets, total = np.cumsum(lengths) - lengths, int(lengths.sum())
    staging = context.stage(out.parent, positions, name)
    with staging as stage, stage.file(name) as path, h5py.File(path, "w") as file:
        file["ep_len"], file["ep_offset"] = lengths.astype(np.int32), offsets.astype(np.int64)
        for stored in (*latents, *columns):
            key, dtype = stored.key.replace("/", "."), context.padded_dtype(stored)
            if key == "actions" and "action" not in snapshot.keys:
                key = "action"
            if key in file:
                raise UsageError(f"Two keys would be called {key!r}. Leave one out with --stream.")
            # stable-worldmodel groups actions along a second axis, so a scalar action needs one.
            shape = stored.spec.shape or ((1,) if key == "action" else ())
            dataset = file.create_dataset(key, (total, *shape), dtype)
            blocks = context.blocks(stored, positions, dtype, pad=True)
            for offset, block in zip(offsets, blocks, strict=True):
                dataset[offset : offset + len(block)] = block.reshape(-1, *shape)
        # The dataset `task` repeats each frame's text, in strings as wide as the longest.
        task_lists = [snapshot.tasks(position) for position in positions]
        widths = [len(task.encode()) for tasks in task_lists for _, task in tasks]
        if widths and "task" not in file:
            dataset = file.create_dataset("task", (total,), f"S{max(*widths, 1)}")
            for offset, length, tasks in zip(offsets, lengths, task_lists, strict=True):
                texts = [(task_at(tasks, frame) or "").encode() for frame in range(length)]
                dataset[offset : offset + length] = np.array(texts, dataset.dtype)
