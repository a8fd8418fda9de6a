# Sourced by the job scripts. `train RECIPE [--data DIR] [--run DIR] [KEY=VALUE ...]` runs one rank on
# each GPU of the allocation, and requeues the job until the run is finished.

MAX_CRASHES=${MAX_CRASHES:-3}  # in a row, with no new checkpoint between them
[[ -d .venv/bin ]] && ! command -v taxoscope >/dev/null && PATH=$PWD/.venv/bin:$PATH
export PATH  # which `sbatch --export` may have left out
if ! command -v taxoscope >/dev/null; then
  echo "The job finds no taxoscope. Run \`make install\`, or give sbatch --export a PATH that has it." >&2
  exit 2
fi

# Takes --data and --run out of the arguments, into DATA and RUN. The rest stay in SETTINGS.
read_arguments() {
  SETTINGS=()
  while (($#)); do
    case $1 in
      --data) DATA=$2; shift ;;
      --run) RUN=$2; shift ;;
      --data=*) DATA=${1#*=} ;;
      --run=*) RUN=${1#*=} ;;
      *) SETTINGS+=("$1") ;;
    esac
    shift
  done
  local extra
  read -ra extra <<<"${OVERRIDES:-}"
  SETTINGS=("${extra[@]}" "${SETTINGS[@]}")
}

# Counts this crash, and prints how many the job has had since its newest checkpoint.
count_crash() {
  local log=$RUN/.crashes-$SLURM_JOB_ID newest
  newest=$(find "$RUN/checkpoints" -maxdepth 1 -name 'step-*' -printf '%f\n' 2>/dev/null | sort -V | tail -n 1)
  mkdir -p -- "$RUN" && echo "after $newest" >>"$log" && grep -cxF "after $newest" "$log" || echo "$MAX_CRASHES"
}

train() {
  local gpus=${SLURM_GPUS_ON_NODE:-0} total=${SLURM_GPUS:-0} warned='' step status log copy copier cause
  # One task of an array has the array's own number as its SLURM_JOB_ID, and to Slurm that number means them all.
  local job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
  local ranks=${RANKS_PER_NODE:-$gpus} flags=()
  ((ranks > 0)) || ranks=1
  local cpus=$((SLURM_CPUS_ON_NODE / ranks))
  ((cpus > 0)) || { cpus=1; flags=(--overcommit); }

  # However the job asked for its GPUs, every rank sees all of its node's. srun would repeat the job's words.
  if ((${total##*:} > 0 && ${total##*:} != SLURM_JOB_NUM_NODES * gpus)); then
    echo "Not requeued: the nodes have different numbers of GPUs. Ask for them with --gpus-per-node." >&2
    exit 2
  fi
  ((gpus > 0)) || [[ ${SLURM_GPUS_PER_NODE:-} != 0 ]] || export CUDA_VISIBLE_DEVICES=  # they are other jobs'
  unset SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND SLURM_GPU_BIND
  ((gpus == 0)) || flags+=(--gpus-per-node="$gpus")

  # Slurm warns only this shell. srun passes the signal on, and the ranks save and exit 75.
  trap 'warned=1; kill -USR1 "$step" 2>/dev/null' USR1
  trap 'warned=1' TERM  # pre-emption and scancel reach the ranks directly: stay alive while they save
  log=$(mktemp)
  exec {copy}> >(trap '' TERM USR1; exec tee -- "$log" >&2)
  copier=$!
  # The ranks get this shell's environment. By itself srun would repeat sbatch's --export, and so drop PATH.
  srun --ntasks=$((SLURM_JOB_NUM_NODES * ranks)) --ntasks-per-node="$ranks" --cpus-per-task="$cpus" "${flags[@]}" \
    --export=ALL --kill-on-bad-exit=1 "$(command -v taxoscope)" \
    train "$1" --data "$DATA" --run "$RUN" "${SETTINGS[@]}" 2>&"$copy" &
  step=$!
  exec {copy}>&-
  while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done  # a trap interrupts `wait`
  wait "$step"; status=$?
  while wait "$copier"; kill -0 "$copier" 2>/dev/null; do :; done

  # srun returns the highest status, which is that of the ranks it killed. Its messages have the cause.
  for cause in 1 2; do
    ((status == 0)) || ! grep -aq "srun: error: .*: Exited with exit code $cause\$" "$log" || status=$cause
  done
  rm -f -- "$log"

  if ((status == 0)); then
    exit 0
  elif [[ $(squeue -h -j "$job" -o %T) != *RUNNING* ]]; then
    exit "$status"  # cancelled, or already being requeued by Slurm
  elif ((status == 2)); then
    echo "Not requeued: the input is wrong." >&2
    exit 2
  elif ((status != 75)) && [[ -z $warned ]] && (($(count_crash) >= MAX_CRASHES)); then
    echo "Not requeued: $MAX_CRASHES crashes in a row with no new checkpoint." >&2
    exit "$status"
  fi
  echo "Requeueing after exit status $status." >&2
  scontrol requeue "$job"
  exit "$status"
}
