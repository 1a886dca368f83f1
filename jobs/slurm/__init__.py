"""Any batch job as a chain of Slurm jobs."""
