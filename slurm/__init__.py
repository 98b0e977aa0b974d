"""Runs a sweep's jobs: on Slurm through submitit, or in a bounded pool on this machine."""
