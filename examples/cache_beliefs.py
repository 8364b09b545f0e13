"""Write a vision-language model's hidden states and a head's predictions to `<split>.pt`.

    python examples/cache_beliefs.py --sft_checkpoint runs/sft --label_dir labels --out_dir beliefs

A belief is the frozen model's pooled hidden state for one labelled sample. Run the script again
after any change, and it recomputes only what that change affects.
"""

import argparse
import sys
from pathlib import Path

import torch

import latentcache as lc


class Head(torch.nn.Linear):
    """Predicts the mean and log-variance of `tta` from a belief. Replace it with your own head."""

    def forward(self, beliefs: torch.Tensor) -> dict[str, torch.Tensor]:  # type: ignore[override]
        mean, logvar = super().forward(beliefs).unbind(-1)
        return {"mean": mean, "logvar": logvar}


def load_head(file: Path) -> Head:
    if not file.is_file():
        sys.exit(f"error: There is no head at {file}. Name its state dict with --head.")
    weights = torch.load(file, map_location="cpu", weights_only=True)
    if set(weights) != {"weight", "bias"}:
        sys.exit(f"error: {file} is no linear layer's state dict. Adapt `Head` in {__file__}.")
    head = Head(weights["weight"].shape[1], 2)
    head.load_state_dict(weights)
    return head


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sft_checkpoint", required=True, help="a Hugging Face name or folder")
    parser.add_argument("--label_dir", type=Path, required=True, help="holds each <split>.json")
    parser.add_argument("--out_dir", type=Path, required=True)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--splits", nargs="+", default=["train", "val"])
    parser.add_argument(
        "--head",
        type=Path,
        help="the head's state dict (default: tta_head.pt in the checkpoint folder)",
    )
    parser.add_argument(
        "--prompt",
        default="Describe what happens next.",
        help="the prompt, in which {goal} stands for a sample's label `goal`",
    )
    parser.add_argument("--pool", choices=["last", "mean"], default="last")
    parser.add_argument("--images_field", default="images")
    parser.add_argument("--metadata_field", default="metadata")
    args = parser.parse_args()

    head = load_head(args.head or Path(args.sft_checkpoint) / "tta_head.pt")
    made = False
    for split in args.splits:
        labels, cache = args.label_dir / f"{split}.json", args.out_dir / f"{split}.cache"
        if not labels.is_file():
            print(f"Skipping the split {split}: there is no {labels}.", file=sys.stderr)
            continue
        beliefs = lc.encode(
            labels,
            cache,
            args.sft_checkpoint,
            name="vlm",
            source_args={"images": args.images_field, "metadata": args.metadata_field},
            prompt=args.prompt,
            pool=args.pool,
            batch_size=args.batch_size,
            replace=True,
            prune=True,
        )
        lc.encode(labels, cache, head, name="head", parent="vlm", replace=True)
        lc.export(cache, args.out_dir, format="belief-pt")
        print(f"{split}: encoded {beliefs.encoded} samples and reused {beliefs.reused}.")
        made = True
    if not made:
        sys.exit(f"error: {args.label_dir} has none of the splits. Check --label_dir and --splits.")


if __name__ == "__main__":
    try:
        main()
    except lc.LatentCacheError as error:
        sys.exit(f"error: {error}")
