"""Submission of one job array through submitit."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import submitit

from sfda.benchmarks.cells import Job
from sfda.benchmarks.jobs import JobOptions
from sfda.data.cache.eviction import get_cache_directory
from sfda.runtime.errors import InputError
from sfda.runtime.files import compute_digest
from sfda.slurm.queue import ControllerUnavailableError, get_slurm_directory, is_transient_error
from sfda.slurm.resources import Resources
from sfda.slurm.sbatch import SbatchRequest
from sfda.slurm.task import Task

_QUEUE_FULL_PATTERN = re.compile(r"(Max|Grp)SubmitJobs?|Resource temporarily unavailable")


class QueueFullError(InputError):
    """Slurm's limit on queued jobs is reached. Each task of an array counts towards it."""


def submit_array(
    jobs: Sequence[Job], options: JobOptions, resources: Resources, request: SbatchRequest, dependencies: set[str]
) -> dict[str, str]:
    """Submit `jobs`, and return their Slurm ids keyed by job directory. The caller must hold the sweep's lock."""
    directory = _create_log_directory(options.output_directory)
    # Avoid srun: its step would read resources from environment variables, some of which are not this job's.
    executor = submitit.SlurmExecutor(directory, max_num_timeout=1000, python=f"exec {shlex.quote(sys.executable)}")
    executor.update_parameters(
        use_srun=False,
        job_name=None,
        wckey=None,
        time=resources.minutes,
        array_parallelism=resources.max_parallel or len(jobs),
        stderr_to_stdout=True,
        setup=resources.setup,
        additional_parameters=request.add_dependencies(dependencies),
    )
    try:
        with _restrict_environment(request.environment):
            handles = executor.map_array(Task("no-requeue" not in request.options), jobs, [options] * len(jobs))
    except submitit.core.utils.FailedJobError as error:
        for orphaned_file in [*directory.glob("[0-9a-f]" * 32 + ".pkl"), *directory.glob(".submission_file_*")]:
            if not orphaned_file.is_symlink():
                orphaned_file.unlink()
        message = f"Slurm refused the jobs: {error}"
        if _QUEUE_FULL_PATTERN.search(str(error)):
            raise QueueFullError(message) from None
        if is_transient_error(str(error)):
            raise ControllerUnavailableError(message) from None
        raise InputError(message) from None
    return {str(job.directory): handle.job_id for job, handle in zip(jobs, handles, strict=True)}


def _create_log_directory(sweep_directory: Path) -> Path:
    """Create the log directory. Return a symlink to it if Slurm or submitit would expand its path (such as `%j`)."""
    directory = get_slurm_directory(sweep_directory) / "logs"
    directory.mkdir(parents=True, exist_ok=True)
    if not set(str(directory)) & set("%\\"):
        return directory
    link = get_cache_directory() / "links" / compute_digest(str(directory))
    link.parent.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(directory)
    return link


@contextmanager
def _restrict_environment(variables: dict[str, str]) -> Iterator[None]:
    """Temporarily restrict `os.environ`, which submitit passes to sbatch, to the names in `variables`."""
    removed = {name: os.environ.pop(name) for name in list(os.environ) if name not in variables}
    try:
        yield
    finally:
        os.environ.update(removed)
