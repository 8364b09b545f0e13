"""Runs LeRobot's own trainer on cached rows. All knowledge of LeRobot's insides is in here.

`trainer.py` wraps a few functions of LeRobot's training script, and `setup.py` has the steps that
happen before the first training step. Importing this package imports neither LeRobot nor torch.
"""

from latentcache.integrations.lerobot.options import Options, TrainResult
from latentcache.integrations.lerobot.trainer import train

__all__ = ["Options", "TrainResult", "train"]
