"""Save what LeRobot 0.3.3 reads from a v2.1 dataset. Runs in that library's environment."""

import sys

import numpy as np
import torch.nn.functional as F
from lerobot.datasets.lerobot_dataset import LeRobotDataset

root, result = sys.argv[1:]
dataset = LeRobotDataset("local/export", root=root, video_backend="pyav")
items = [dataset[index] for index in range(len(dataset))]
read = {name: [item[name] for item in items] for name in ("action", "episode_index", "task")}
for camera in dataset.meta.camera_keys:
    read[camera] = [F.adaptive_avg_pool2d(item[camera] * 255, 8).permute(1, 2, 0) for item in items]
read["action_mean"] = dataset.meta.stats["action"]["mean"]
read["ends"] = [e["action_config"][0]["end_frame"] for e in dataset.meta.episodes.values()]
np.savez(result, **{name: np.stack(values) for name, values in read.items()})
