#!/bin/bash
# MoCo v2 on 2 nodes of 4 GPUs, across time limits and pre-emptions:  sbatch requeue.sbatch /data/imagenet
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=12
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120

# Two minutes before the limit, SLURM sends SIGUSR1 to the ranks, which save and exit with 128 + 10.
srun --kill-on-bad-exit=0 .venv/bin/python main_moco.py --config mocov2 "$1"
status=$?
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"  # the same command resumes
fi
exit "$status"
