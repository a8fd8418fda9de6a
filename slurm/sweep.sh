#!/bin/bash
# A whole table, or the values of one key, over seeds. From the repository's root:
#   sbatch slurm/sweep.sh RECIPE slurm/tables/tida3.txt --data DIR [--run DIR] [KEY=VALUE ...]
#   sbatch slurm/sweep.sh RECIPE method.fine=1.5,2,3 --data DIR [--run DIR] [KEY=VALUE ...]
# A table has a name and settings on each line. SEEDS in the environment is their number, by default 3.
# The runs go to DIR/ROW/seed-N, by default under runs/RECIPE. Spare tasks of the array end at once.
#SBATCH --job-name=taxoscope-sweep --array=0-23
#SBATCH --nodes=1 --gpus-per-node=1 --ntasks-per-node=1 --cpus-per-task=8
#SBATCH --time=24:00:00 --signal=B:USR1@300 --requeue --open-mode=append

source slurm/job.bash || { echo "Submit this from the repository's root." >&2; exit 2; }
recipe=${1:?Name a recipe} table=${2:?Give a table, or KEY=VALUE,VALUE}
read_arguments "${@:3}"
: "${DATA:?Give --data DIR}" "${RUN:=runs/$(basename -- "$recipe" .yaml)}" "${SEEDS:=3}"

rows=()
if [[ -f $table ]]; then
  mapfile -t rows < <(sed 's/#.*//; s/\r//; /^\s*$/d' -- "$table")
elif [[ $table == *=* ]]; then
  IFS=', ' read -ra values <<<"${table#*=}"
  for value in "${values[@]}"; do rows+=("${table%%=*}=$value ${table%%=*}=$value"); done
fi
((${#rows[@]})) || { echo "$table is neither a table with rows nor KEY=VALUE,VALUE." >&2; exit 2; }

tasks=$((${#rows[@]} * SEEDS))
((SLURM_ARRAY_TASK_ID < tasks)) || exit 0
if ((SLURM_ARRAY_TASK_MIN == 0 && SLURM_ARRAY_TASK_MAX == 23 && tasks > 24)); then
  echo "${#rows[@]} rows and $SEEDS seeds need sbatch --array=0-$((tasks - 1))." >&2
  exit 2
fi
read -ra row <<<"${rows[SLURM_ARRAY_TASK_ID % ${#rows[@]}]}"
seed=$((SLURM_ARRAY_TASK_ID / ${#rows[@]}))
export MLFLOW_TRACKING_URI=${MLFLOW_TRACKING_URI:-sqlite:///$RUN/mlflow.db}  # one store for all rows
RUN=$RUN/${row[0]//\//_}/seed-$seed
SETTINGS+=("${row[@]:1}" "seed=$seed")
train "$recipe"
