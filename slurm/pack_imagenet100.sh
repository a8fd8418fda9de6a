#!/bin/bash
# Packs the 100 ImageNet classes that TIDA, TRSSL and ORCA use. From the repository's root:
#   sbatch slurm/pack_imagenet100.sh IMAGENET [OUT]
# docs/papers.md lists the layouts of IMAGENET. It also runs under plain bash.
#SBATCH --job-name=pack_imagenet100 --nodes=1 --ntasks=1 --cpus-per-task=16 --time=2:00:00

source slurm/job.bash || { echo "Submit this from the repository's root." >&2; exit 2; }
exec taxoscope pack --classes data/lists/imagenet100_tida.txt --max-side 512 -- \
  "${1:?Give the ImageNet folder}" "${2:-shards/imagenet100}"
