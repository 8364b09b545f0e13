"""Train four small policies, and save each as a Hydra run, with a config and a `snapshot.pt`.

python examples/comparison/train.py DATASET --views top wrist
"""

import argparse
import sys
from pathlib import Path

import torch
import yaml
from policy import Policy

import latentcache as lc

RUNS = Path(__file__).parent / "runs"
RECIPES = {
    "cls_1cam": ("cls", 1, True),
    "cls_2cam_raw": ("cls", 2, False),
    "patch_1cam_raw": ("patches", 1, False),
    "patch_2cam": ("patches", 2, True),
}
HORIZON, CHUNK = 2, 4


def train(args: argparse.Namespace, recipe: str, pool: str, views: int, scaled: bool) -> None:
    options = {"size": args.size, "pool": pool}
    lc.encode(args.dataset, RUNS / "cache", args.encoder, name=pool, cameras=args.views, **options)
    training, held_out = lc.open(RUNS / "cache").split(val=args.val)
    fields = {
        "obs": lc.Window([f"{pool}/{view}" for view in args.views[:views]], range(1 - HORIZON, 1)),
        "action": lc.Window("action", range(CHUNK), normalize="zscore" if scaled else None),
    }
    samples = training.samples(fields, edges="pad")
    some = next(samples.batches(1024))
    _, _, tokens, width = some["obs"].shape
    model = {"horizon": HORIZON, "tokens": tokens, "width": width, "chunk": CHUNK}
    model["actions"] = some["action"].shape[-1]

    torch.manual_seed(0)
    policy = Policy(**model)
    policy.codebook.fit(some["action"].flatten(1))
    if scaled:
        stats = samples.stats["action"]
        policy.action_mean, policy.action_std = torch.tensor(stats.mean), torch.tensor(stats.std)
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-3)
    for batch in samples.batches(32, epochs=args.epochs):
        optimizer.zero_grad()
        policy(batch["obs"], None, batch["action"])[1].backward()
        optimizer.step()

    (hydra := RUNS / recipe / ".hydra").mkdir(parents=True, exist_ok=True)
    config = {"dataset": str(args.dataset.resolve()), "val": held_out.episodes}
    config |= {"encoder": args.encoder, "image": options, "views": args.views[:views]}
    config |= {"horizon": HORIZON, "model": model | {"horizon": "${horizon}"}}
    (hydra / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    snapshot = {"model": policy, "epoch": args.epochs - 1, "wandb_run_id": None}
    torch.save(snapshot, draft := RUNS / recipe / "snapshot.tmp")
    draft.replace(draft.with_suffix(".pt"))
    print(f"Trained {recipe}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--views", nargs=2, required=True, help="the names of two cameras")
    parser.add_argument(
        "--encoder",
        default="facebook/dinov2-small",
        help="a Hugging Face name, or an absolute path",
    )
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--val", type=int, nargs="+", default=[0], help="held-out episodes")
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()
    for recipe, choices in RECIPES.items():
        train(args, recipe, *choices)


if __name__ == "__main__":
    try:
        main()
    except lc.LatentCacheError as error:
        sys.exit(f"error: {error}")
