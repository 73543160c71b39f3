"""Start a local, MPI or Slurm cluster."""
