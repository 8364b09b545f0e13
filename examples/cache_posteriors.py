"""Encode `frames.npy` with a frozen VAE, and write `mu.npy` and `logvar.npy` beside it.

python examples/cache_posteriors.py --ckpt vae.pt --data episodes --suffix v1vae
"""

import argparse
import sys
from pathlib import Path

import latentcache as lc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--ckpt",
        type=Path,
        required=True,
        help="weights saved by vae.py, or a diffusers VAE's folder",
    )
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds frames.npy")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--suffix", default="", help="added to the file names: mu_SUFFIX.npy")
    args = parser.parse_args()

    cache, name = args.data / "cache", args.suffix.removeprefix("_") or "vae"
    is_own = not args.ckpt.is_dir()
    result = lc.encode(
        args.data,
        cache,
        f"{Path(__file__).with_name('vae.py')}:load" if is_own else args.ckpt,
        args={"ckpt": args.ckpt} if is_own else None,
        name=name,
        cameras="frames",
        device=args.device,
        batch_size=args.batch_size,
        replace=True,
        prune=True,
    )
    files = lc.export(cache, args.data, format="episode-npy", streams=name, suffix=args.suffix)
    print(f"Encoded {result.encoded} episodes and reused {result.reused}.")
    print(f"Wrote {', '.join(files.written) or 'nothing new'} in {files.folder}.")


if __name__ == "__main__":
    try:
        main()
    except lc.LatentCacheError as error:
        sys.exit(f"error: {error}")
