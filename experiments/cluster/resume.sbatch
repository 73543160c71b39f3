#!/usr/bin/env bash
# Run a checkpointed search on MPI ranks for as many time limits as it takes.
#
#   sbatch resume.sbatch dmeta logic train network.sif data.csv --mpi --output run --max-seconds 86400
#   sbatch --ntasks=34 --time=4:00:00 resume.sbatch python my_script.py
#
# Two ranks serve as scheduler and client; the others are workers. They connect over TLS.
#SBATCH --job-name=dmeta
#SBATCH --ntasks=6
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

save_and_requeue() {
  echo "Near the time limit: saving, and queueing again."
  scancel --signal=TERM "$SLURM_JOB_ID" # reaches the ranks, but not this script
  wait
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap save_and_requeue USR1

# Set SLURM_MPI_TYPE to your site's MPI type, such as pmix for Open MPI.
srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit "$@" &
wait $!
