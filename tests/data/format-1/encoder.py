import torch.nn.functional as F


def posterior(cells):
    def encode(pixels):
        mu = F.adaptive_avg_pool2d(pixels * 255, cells).permute(0, 2, 3, 1)
        return {"mu": mu, "logvar": -pixels.mean((2, 3))}

    return encode
