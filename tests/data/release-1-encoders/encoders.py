"""Encoders whose recipes latentcache 0.1 spelled otherwise, or recorded only in part."""

from pathlib import Path

import numpy as np
import torch
from shading import shade


def closure():
    table = torch.from_numpy(np.load(Path(__file__).with_name("table.npy")))
    return lambda pixels: table[(shade(pixels).mean((1, 2, 3)) * 255).round().long()]


def half():
    layer = torch.nn.Conv2d(3, 2, 4, 4, bias=False)
    layer.weight.data = torch.linspace(-1, 2, 96).reshape(2, 3, 4, 4)
    return layer.bfloat16()


def folder(settings):
    scale = float(Path(settings, "scale.txt").read_text())
    return lambda pixels: pixels.mean((2, 3)) * scale
