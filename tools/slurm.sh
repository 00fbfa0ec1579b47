#!/usr/bin/env bash
# Train on several nodes, saving and requeueing before the time limit. From an activated environment:
#   sbatch --nodes=2 --gpus-per-node=4 tools/slurm.sh imagenet_v2 data.root=DIR
#SBATCH --job-name=moco
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -uo pipefail

# Left alone, torchrun kills its workers 30 seconds after SIGTERM. Give them most of the 180 above, and keep the rest
# for requeueing.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-150}"

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu --max-restarts=3 --rdzv-backend=c10d \
  --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$head:$((20000 + SLURM_JOB_ID % 10000))" -m moco train "$@" &
step=$!

save_and_requeue() {
  scancel --signal=TERM "$SLURM_JOB_ID"  # reaches the job's steps, not this script
  wait "$step"
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap save_and_requeue USR1
wait "$step"
