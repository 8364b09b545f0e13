#!/usr/bin/env bash
# Encode a dataset as a Slurm array, with a GPU for each task:
#
#   sbatch examples/encode.sbatch DATASET CACHE --encoder facebook/dinov2-small --as dino
#
# The last task to finish publishes the cache. To resume, submit the script again. You may change
# the number of tasks, if you set SHARDS to match:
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

# The number of shards comes from SHARDS and not from Slurm's task count, so that `--array=3,7`
# reruns just those two of the 16. `exec` lets latentcache receive the signal that Slurm sends
# before the time limit, so that it can save its finished work.
exec latentcache encode "$@" --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-16}"
