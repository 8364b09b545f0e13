"""transformers' ConvNeXt, with one pooled feature vector for each frame."""

from dataclasses import replace
from typing import Any

from latentcache.encoders import Checkpoint, Family, Geometry, Settings


class ConvNextFamily(Family):
    kinds = ("frames",)

    def defaults(self, checkpoint: Checkpoint, settings: Settings) -> Settings:
        side = checkpoint.config["image_size"]
        return replace(settings, size=settings.size or (side, side))

    def geometry(self, checkpoint: Checkpoint) -> Geometry:
        # The first layer divides each side by the patch size, and each later stage halves it.
        config = checkpoint.config
        return Geometry(pixels=config["patch_size"] * 2 ** (config["num_stages"] - 1))

    def load(self, checkpoint: Checkpoint, settings: Settings) -> Any:
        import torch
        import transformers

        class Pooled(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = transformers.ConvNextModel.from_pretrained(checkpoint.folder)

            def forward(self, pixels: torch.Tensor) -> torch.Tensor:
                mean = pixels.new_tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
                std = pixels.new_tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
                pooled: torch.Tensor = self.model((pixels - mean) / std).pooler_output
                return pooled

        return Pooled()
