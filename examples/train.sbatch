#!/bin/bash
# Trains on all tasks of a Slurm job, for as many time limits as that takes:
#
#     sbatch examples/train.sbatch --model unet --compressor topk --model-dir runs/unet
#
# Submit it in the checkout, after `python run.py setup`. With gradwire installed, put `gradwire`
# for `python3 run.py`. sbatch's own flags, such as -N4 or --gpus-per-node=4, go before the script.
# --no-kill keeps the allocation when it loses a node, which gradwire's --min-hosts can then survive.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append

# No srun and no mpirun: gradwire starts a rank for each task. In the background, since bash runs
# a trap only between commands.
python3 run.py "$@" &
job=$!

trap 'is_time_up=1; kill -TERM "$job"' USR1
trap 'kill -TERM "$job"' TERM # After scancel, or when the job is preempted.

# A signal ends the wait, while the ranks still have to save.
while wait "$job"; code=$?; [ -d "/proc/$job" ]; do :; done

if [ -n "$is_time_up" ] && [ "$code" = 143 ]; then
  # In an array, one task's SLURM_JOB_ID also names all of them.
  scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit "$code"
