#!/bin/bash
# Trains until the script ends, on whichever nodes there are:  sbatch train.sbatch s3://BUCKET/RUN train.py [ARGS]
#SBATCH --job-name=train
#SBATCH --nodes=4-8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

mirror=$1
shift
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 # or restarted ranks can find the addresses of the dead ones

# SLURM requeues by itself after a node's failure or a preemption, but not at the time limit or after a crash.
trap 'scontrol requeue "$SLURM_JOB_ID"; exit' USR1
srun --kill-on-bad-exit torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint "$head:29400" --rdzv-id "$SLURM_JOB_ID" \
    -m unickpt.run --mirror "$mirror" --keep 3 "$@" &
wait $! && exit

# A refusal would come again on every launch, so there is a limit.
if [ "${SLURM_RESTART_COUNT:-0}" -lt 50 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit 1
