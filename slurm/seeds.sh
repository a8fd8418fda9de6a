#!/bin/bash
# Any recipe, once for each index of the array, which is its seed. From the repository's root:
#   sbatch [--array=0-4 ...] slurm/seeds.sh RECIPE --data DIR [--run DIR] [KEY=VALUE ...]
# The runs go to DIR/seed-N, by default under runs/RECIPE.
#SBATCH --job-name=taxoscope-seeds --array=0-2
#SBATCH --nodes=1 --gpus-per-node=1 --ntasks-per-node=1 --cpus-per-task=8
#SBATCH --time=24:00:00 --signal=B:USR1@300 --requeue --open-mode=append

source slurm/job.bash || { echo "Submit this from the repository's root." >&2; exit 2; }
recipe=${1:?Name a recipe: sbatch slurm/seeds.sh RECIPE --data DIR}
read_arguments "${@:2}"
: "${DATA:?Give --data DIR}" "${RUN:=runs/$(basename -- "$recipe" .yaml)}"
RUN=$RUN/seed-$SLURM_ARRAY_TASK_ID
SETTINGS+=("seed=$SLURM_ARRAY_TASK_ID")
train "$recipe"
