"""Tracking and cancellation of a sweep's pending and running jobs, on Slurm or locally. slurmdbd is not required."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from sfda.benchmarks.sweep_directory import is_locked
from sfda.runtime.errors import InputError
from sfda.runtime.files import compute_digest, write_json

# A new job would inherit the enclosing allocation's variables, and SQUEUE_* and SCANCEL_* defaults filter out jobs.
_EXCLUDED_ENV = re.compile(r"(SLURM|SLURMD|SRUN|SUBMITIT|SQUEUE|SCANCEL)_(?!(CONF|CONF_SERVER|CLUSTERS|JWT|UMASK)$)")
_TRANSIENT_ERRORS = re.compile(r"timed out|Unable to contact|Zero Bytes|Connection (refused|reset)|standby mode")


class ControllerUnavailableError(InputError):
    """The Slurm controller is busy or restarting."""


def get_slurm_directory(sweep_directory: Path) -> Path:
    return sweep_directory / "queue" / "slurm"


def _get_local_directory(sweep_directory: Path) -> Path:
    return sweep_directory / "queue" / "local"


def get_job_name(sweep_directory: Path) -> str:
    """Return the Slurm job name that identifies this sweep's jobs. Job ids do not, since Slurm reuses them."""
    return f"sfda-{compute_digest(str(sweep_directory.resolve()))}"


def get_clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _EXCLUDED_ENV.match(name)}


def is_transient_error(error_message: str) -> bool:
    return bool(_TRANSIENT_ERRORS.search(error_message))


def run_slurm_command(*command: str) -> str:
    """Run `command` and return its stdout. Transient errors are retried, so `command` must be idempotent."""
    if not shutil.which(command[0]):
        raise InputError(f"`{command[0]}` is not on PATH. Run this on a machine that can submit to Slurm.")
    for _ in range(3):
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=get_clean_environment())
        if not result.returncode:
            return result.stdout
        error_message = f"`{command[0]}` failed: {result.stderr.strip()}"
        if not is_transient_error(error_message):
            raise InputError(error_message)
    raise ControllerUnavailableError(error_message)


def get_array_id(job_id: str) -> str:
    return job_id.partition("_")[0]


def record_submission(sweep_directory: Path, job_ids: dict[str, str], name: str) -> None:
    """Record `job_ids`, keyed by job directory, and the jobs' Slurm job `name`."""
    write_json(get_slurm_directory(sweep_directory) / f"name-{compute_digest(name)}.json", name)
    write_json(get_slurm_directory(sweep_directory) / f"submitted-{time.time_ns()}.json", job_ids)


def read_submitted_job_ids(sweep_directory: Path) -> dict[str, str]:
    """Return the latest Slurm job id of each job directory."""
    files = sorted(get_slurm_directory(sweep_directory).glob("submitted-*.json"))
    return {directory: job_id for file in files for directory, job_id in json.loads(file.read_text()).items()}


def query_active_job_ids(sweep_directory: Path) -> dict[str, str]:
    """Return the entries of `read_submitted_job_ids` that are pending or running on Slurm."""
    job_ids = read_submitted_job_ids(sweep_directory)
    if not job_ids or not shutil.which("squeue"):
        return {}
    recorded_names = (json.loads(file.read_text()) for file in get_slurm_directory(sweep_directory).glob("name-*.json"))
    name_option = "--name=" + ",".join({get_job_name(sweep_directory), *recorded_names})
    active_ids = set(run_slurm_command("squeue", "--noheader", "--all", "--array", "--format=%i", name_option).split())
    return {directory: job_id for directory, job_id in job_ids.items() if job_id in active_ids}


@contextmanager
def register_local_sweep(sweep_directory: Path, job_directories: list[str]) -> Iterator[None]:
    """Register this process as the owner of `job_directories` for `sfda status` and `sfda cancel`, until it exits."""
    host, pid = socket.gethostname(), os.getpid()
    file = _get_local_directory(sweep_directory) / f"{host}-{pid}.json"
    write_json(file, {"host": host, "process": pid, "folders": job_directories})
    with FileLock(file.with_suffix(".lock")):
        try:
            yield
        finally:
            file.unlink()


def iter_local_sweeps(sweep_directory: Path) -> Iterator[dict[str, Any]]:
    for file in _get_local_directory(sweep_directory).glob("*.json"):
        if is_locked(FileLock(file.with_suffix(".lock"))):
            with suppress(FileNotFoundError):  # the sweep ended after the lock check
                yield json.loads(file.read_text())


def cancel_sweeps(sweep_directory: Path) -> bool:
    """Cancel every sweep on `sweep_directory`. Return True if any was active."""
    sweeps, host = list(iter_local_sweeps(sweep_directory)), socket.gethostname()
    for sweep in sweeps:  # before scancel, since one may be waiting to submit more jobs
        if sweep["host"] == host:
            os.kill(sweep["process"], signal.SIGTERM)
    if array_ids := set(map(get_array_id, query_active_job_ids(sweep_directory).values())):
        run_slurm_command("scancel", "--quiet", *array_ids)
    if other_hosts := {sweep["host"] for sweep in sweeps} - {host}:
        raise InputError(f"A sweep on this directory is running on {', '.join(sorted(other_hosts))}. Cancel it there.")
    return bool(sweeps or array_ids)
