"""Cache Wan's video and text latents of a LeRobot dataset, and write them for LingBot-VA.

    python examples/cache_video_latents.py --wan_dir wan --verify_episode0 --verify_root released
    python examples/cache_video_latents.py --wan_dir wan --lerobot_root data --cam_keys top wrist

Run the first command to check your settings: it encodes episode 0 of a released dataset, and
compares the result with that dataset's latent files. The second command does the long run.
"""

import argparse
import json
import sys
from pathlib import Path

import latentcache as lc


def verify_episode0(args: argparse.Namespace, root: Path) -> None:
    files = sorted(root.glob("latents/*/*/episode_000000_*.pth"))
    cameras = tuple(args.cam_keys or [""])
    firsts = {f.parent: f for f in reversed(files) if f.parent.name.endswith(cameras)}
    if not firsts:
        sys.exit(f"error: {root} has no latents of episode 0. Check --verify_root and --cam_keys.")
    problems = []
    for reference in [*sorted(firsts.values()), *root.glob("empty_emb.pt")]:
        report = lc.verify(
            against=reference,
            source=root,
            encoder=args.wan_dir,
            interpolation=args.interpolation,
            text_padding=args.text_padding,
            device=args.device,
        )
        print(reference.relative_to(root))
        for part in report.against:
            errors = f"absolute {part['absolute_error']:.2g}, relative {part['relative_error']:.2g}"
            print(f"  Error of the {part['part']}: {errors}")
        problems += report.problems
    if problems:
        sys.exit("\n".join(dict.fromkeys(problems)))


def encode_and_export(args: argparse.Namespace, root: Path) -> None:
    cache = args.cache or root.with_name(f"{root.name}-cache")
    result = lc.encode(
        root,
        cache,
        args.wan_dir,
        name="wan",
        cameras=args.cam_keys,
        size=args.size,
        stride=args.stride,
        fps=args.fps,
        interpolation=args.interpolation,
        text_padding=args.text_padding,
        device=args.device,
        replace=True,
        prune=True,
    )
    version = json.loads((root / "meta" / "info.json").read_bytes())["codebase_version"]
    out = args.out or (root if version == "v2.1" else root.with_name(f"{root.name}-lingbot"))
    files = lc.export(cache, out, format="lingbot-va", streams=result.keys, replace=args.replace)
    trimmed = sum(result.trimmed.values())
    print(f"Encoded {result.encoded} episodes, trimming {trimmed} frames; reused {result.reused}.")
    print(f"Wrote {len(files.written)} files in {files.folder}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--wan_dir", required=True, help="a Wan folder with vae, text_encoder and tokenizer"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--lerobot_root", type=Path)
    parser.add_argument("--cam_keys", nargs="+", help="the cameras to encode (default: all)")
    parser.add_argument(
        "--verify_episode0",
        action="store_true",
        help="only compare with the existing latents of episode 0, and write nothing",
    )
    parser.add_argument(
        "--verify_root", type=Path, help="the dataset to compare with (default: --lerobot_root)"
    )
    parser.add_argument(
        "--size",
        default="256",
        help="the frame size, which may differ by camera: 256x320,wrist=128x160",
    )
    parser.add_argument("--stride", type=int)
    parser.add_argument("--fps", type=float)
    parser.add_argument("--interpolation", choices=["aliased", "area", "bilinear", "bicubic"])
    parser.add_argument("--text_padding", choices=["zero", "model"])
    parser.add_argument(
        "--cache", type=Path, help="the cache's folder (default: beside the dataset)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        help="where to export (default: into the dataset if it is v2.1, or else beside it)",
    )
    parser.add_argument(
        "--replace", action="store_true", help="remove latent files that another script wrote"
    )
    args = parser.parse_args()

    root = args.verify_root or args.lerobot_root
    if root is None or (args.verify_root and not args.verify_episode0):
        parser.error("give --lerobot_root, or --verify_episode0 with --verify_root")
    (verify_episode0 if args.verify_episode0 else encode_and_export)(args, root.resolve())


if __name__ == "__main__":
    try:
        main()
    except lc.LatentCacheError as error:
        sys.exit(f"error: {error}")
