"""Train a small convolutional VAE, for `cache_posteriors.py` to use in place of your own.

python examples/vae.py --data episodes --ckpt vae.pt
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIDE = 32


class VAE(nn.Module):
    def __init__(self, z_dim: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 16, 4, 2, 1),
            nn.SiLU(),
            nn.Conv2d(16, 32, 4, 2, 1),
            nn.SiLU(),
            nn.Flatten(),
            nn.Linear(32 * 8 * 8, 2 * z_dim),
        )
        self.decoder = nn.Sequential(
            nn.Linear(z_dim, 32 * 8 * 8),
            nn.SiLU(),
            nn.Unflatten(1, (32, 8, 8)),
            nn.ConvTranspose2d(32, 16, 4, 2, 1),
            nn.SiLU(),
            nn.ConvTranspose2d(16, 3, 4, 2, 1),
            nn.Sigmoid(),
        )

    def encode(self, pixels: Tensor) -> dict[str, Tensor]:
        """Map pixels `[N, 3, H, W]` in 0..1 to `mu` and `logvar`, each `[N, z_dim]`."""
        mu, logvar = self.encoder(F.adaptive_avg_pool2d(pixels, SIDE) - 0.5).chunk(2, dim=1)
        return {"mu": mu, "logvar": logvar}


def load(ckpt: str) -> Callable[[Tensor], dict[str, Tensor]]:
    """Load a checkpoint and return its encode function. latentcache calls this as `vae.py:load`."""
    weights = torch.load(ckpt, map_location="cpu", weights_only=True)
    vae = VAE(weights["decoder.0.weight"].shape[1])
    vae.load_state_dict(weights)
    return vae.encode


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the VAE on a folder's frames.npy.")
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds frames.npy")
    parser.add_argument("--ckpt", type=Path, required=True, help="where to save the weights")
    parser.add_argument("--z-dim", type=int, default=16)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    torch.manual_seed(0)
    episodes = np.load(args.data / "frames.npy", mmap_mode="r")
    frames, vae = episodes.reshape(-1, *episodes.shape[2:]), VAE(args.z_dim)
    optimizer = torch.optim.Adam(vae.parameters(), 2e-3)
    white, errors = 1.0 if frames.dtype.kind == "f" and episodes[0].max() <= 1 else 255.0, []
    for _ in range(args.steps):
        batch = frames[torch.randint(len(frames), (32,)).numpy()]
        pixels = torch.from_numpy(batch).float().permute(0, 3, 1, 2) / white
        mu, logvar = vae.encode(pixels).values()
        drawn = mu + torch.randn_like(mu) * (logvar / 2).exp()
        error = F.mse_loss(vae.decoder(drawn), F.adaptive_avg_pool2d(pixels, SIDE))
        divergence = (mu**2 + logvar.exp() - logvar - 1).mean() / 2
        optimizer.zero_grad()
        (error + 1e-3 * divergence).backward()
        optimizer.step()
        errors.append(error.item())
    torch.save(vae.state_dict(), args.ckpt)
    print(f"Reconstruction error: {errors[0]:.4f} at first, {errors[-1]:.4f} at last.")


if __name__ == "__main__":
    main()
