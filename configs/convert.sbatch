#!/bin/bash
# Converts on several nodes:  sbatch convert.sbatch SRC [DST] [FLAGS]
# It needs no GPU. SRC and DST have to be on a file system that all nodes share.
#SBATCH --job-name=unickpt
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=02:00:00
#SBATCH --requeue

# A job that is requeued, or submitted again with any number of nodes, continues from the finished files.
srun --kill-on-bad-exit python -m unickpt convert "$@" --distributed
