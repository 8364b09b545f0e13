import torch
import torch.nn.functional as F


def _blocks(pixels):
    return F.adaptive_avg_pool2d(pixels * 255, 8).permute(0, 2, 3, 1)


def video():
    return _blocks


def text():
    return lambda texts: [torch.tensor([*each.encode(), 0]).float()[:, None] for each in texts]


def belief():
    return lambda images, metadata: torch.cat([_blocks(own[-1:]) for own in images])


def head():
    return lambda rows: {"mean": rows[:, -1, -1, 0].round()}
