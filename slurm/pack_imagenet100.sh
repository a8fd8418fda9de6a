#!/bin/bash
# Packs the 100 ImageNet classes that TIDA, TRSSL and ORCA use. From the repository's root:
#   sbatch slurm/pack_imagenet100.sh [--in-place] IMAGENET [OUT]
# IMAGENET is a folder in a layout that docs/papers.md lists, or ImageNet-1k as tars or Parquet files (docs/data.md).
# With --in-place, OUT gets only an index of the tars. It also runs under plain bash, and the same command resumes.
#SBATCH --job-name=pack_imagenet100 --nodes=1 --ntasks=1 --cpus-per-task=16 --time=2:00:00

source slurm/job.bash || { echo "Submit this from the repository's root." >&2; exit 2; }
how=(--max-side 512) places=()
for word; do
  if [[ $word == --in-place ]]; then how=(--in-place); else places+=("$word"); fi
done
exec taxoscope pack --classes data/lists/imagenet100_tida.txt "${how[@]}" -- \
  "${places[0]:?Give the ImageNet folder or its tars}" "${places[1]:-shards/imagenet100}"
