"""Export the runs in `set.yaml` as one bundle, to compare their policies on the robot.

python examples/comparison/export.py --out ship --runner-config runner.yaml
"""

import argparse
import sys
from pathlib import Path

import latentcache as lc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--runner-config", type=Path)
    parser.add_argument(
        "--write-pickles", action="store_true", help="also write policy.pt and encoder.pt"
    )
    args = parser.parse_args()

    report = lc.build_bundle(
        Path(__file__).with_name("set.yaml"),
        args.out,
        runner_config=args.runner_config,
        allow_pickle=True,  # Safe here, because our own train.py wrote the snapshots.
        write_pickles=args.write_pickles,
    )
    for policy in report.policies:
        print(f"{policy['label']}: held-out error {policy['held_out']['error']:.3g}")
    print(f"Exported to {report.path}.")


if __name__ == "__main__":
    try:
        main()
    except lc.LatentCacheError as error:
        sys.exit(f"error: {error}")
