"""Writes the cache beside this file. Run it with latentcache 0.1, from within this folder."""

import shutil
from pathlib import Path

import numpy as np

import latentcache as lc

Path("dataset").mkdir()
levels = np.array([[200, 180], [3, 120], [90, 250]], np.uint8)
np.save("dataset/frames.npy", np.broadcast_to(levels[..., None, None, None], (3, 2, 8, 8, 3)))
np.save("table.npy", np.arange(512, dtype=np.float32).reshape(256, 2))
Path("settings").mkdir()
Path("settings/scale.txt").write_text("2")
(clutter := Path("settings/.DS_Store")).write_text("icons")
for name, args in {"closure": {}, "half": {}, "folder": {"settings": "./settings"}}.items():
    lc.encode("dataset", "cache", f"encoders.py:{name}", args=args, device="cpu")
lc.gc("cache", keep=0)
shutil.rmtree("cache/notes")
clutter.unlink()  # Git is often told to ignore this file, so the tests write it again.
