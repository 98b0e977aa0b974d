"""The callable that submitit runs in a Slurm job."""

import os
from dataclasses import dataclass, replace

import submitit

from sfda.benchmarks.cells import Cell, Job
from sfda.benchmarks.jobs import JobOptions, run_job
from sfda.benchmarks.sweep_directory import SweepDirectory
from sfda.runtime.allocator import retain_freed_memory
from sfda.runtime.errors import InputError


@dataclass(frozen=True)
class Task:
    may_requeue: bool

    def __call__(self, job: Job, options: JobOptions) -> None:
        retain_freed_memory()
        core_count = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"]
        run_job(job, replace(options, thread_count=int(core_count)))
        if isinstance(job, Cell):  # so that results.csv is complete when a detached sweep ends
            SweepDirectory(options.output_directory).collate_results()

    def checkpoint(self, job: Job, options: JobOptions) -> submitit.helpers.DelayedSubmission:
        """Requeue at the time limit. State is saved by periodic checkpoints, since pre-emption sends no warning."""
        if not self.may_requeue:
            raise InputError("The job reached its time limit, and requeueing is disabled. Rerun the command to resume.")
        return submitit.helpers.DelayedSubmission(self, job, options)
