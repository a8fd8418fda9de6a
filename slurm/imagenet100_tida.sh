#!/bin/bash
# TIDA on ImageNet-100. From the repository's root:
#   sbatch [--nodes=N --gpus-per-node=G ...] slurm/imagenet100_tida.sh [--data DIR] [--run DIR] [KEY=VALUE ...]
# DATA, RUN and OVERRIDES in the environment do the same. See docs/clusters.md.
#SBATCH --job-name=imagenet100_tida
#SBATCH --nodes=1 --gpus-per-node=4 --ntasks-per-node=1 --cpus-per-task=32
#SBATCH --time=24:00:00 --signal=B:USR1@300 --requeue --open-mode=append

source slurm/job.bash || { echo "Submit this from the repository's root." >&2; exit 2; }
read_arguments "$@"
: "${DATA:=shards/imagenet100}" "${RUN:=runs/imagenet100_tida}"
train imagenet100_tida
