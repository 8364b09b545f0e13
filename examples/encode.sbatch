#!/usr/bin/env bash
# Encode a dataset as a Slurm array, with a GPU for each task:
#
#   sbatch examples/encode.sbatch DATASET CACHE --encoder facebook/dinov2-small --as dino
#
# The last task to finish publishes. To resume, submit it again, with any number of tasks:
#
#   SHARDS=4 sbatch --array=0-3 examples/encode.sbatch ...
#
#SBATCH --job-name=latentcache
#SBATCH --array=0-15
#SBATCH --gpus=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@60

# The count is not Slurm's own, so that `--array=3,7` runs just those two again.
# With exec, the signal before the time limit reaches latentcache, which commits its work.
exec latentcache encode "$@" --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-16}"
