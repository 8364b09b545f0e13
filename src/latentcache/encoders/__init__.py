"""Turns frames, clips, texts and labelled samples into named tensors.

All pixel preprocessing is in this package. `spec`, `checkpoint`, `families`, `settings` and
`prompts` describe an encoder without importing torch. The other modules load and run one.

The names in `__all__` are what a new family of pretrained models needs. See CONTRIBUTING.md.
"""

from latentcache.encoders.checkpoint import Checkpoint
from latentcache.encoders.families.base import Family, Geometry
from latentcache.encoders.settings import Settings

__all__ = ["Checkpoint", "Family", "Geometry", "Settings"]
