"""The state of every planned cell. Files and locks take precedence over the scheduler's state."""

from pathlib import Path

import pandas as pd

from sfda.benchmarks.sweep_directory import ROW_KEYS, JobDirectory, SweepDirectory, is_locked
from sfda.slurm.queue import get_slurm_directory, iter_local_sweeps, query_active_job_ids, read_submitted_job_ids

STATES = ("done", "running", "queued", "failed", "lost")


def get_cell_states(sweep_directory: Path) -> pd.DataFrame:
    """Return one row per cell: its identifying columns, `seed`, `state` and, where applicable, `cause` and `log`."""
    cells, _ = SweepDirectory(sweep_directory).read_plans()
    queued = set(query_active_job_ids(sweep_directory))
    queued.update(directory for sweep in iter_local_sweeps(sweep_directory) for directory in sweep["folders"])
    job_ids = read_submitted_job_ids(sweep_directory)

    def get_state(name: str) -> tuple[str, str, str]:
        job_directory = JobDirectory(sweep_directory / name)
        is_running = not job_directory.result_path.exists() and is_locked(job_directory.create_lock())
        if job_directory.result_path.exists():
            return "done", "", ""
        if is_running:
            return "running", "", str(job_directory.log_path)
        if cause := job_directory.read_failure_cause():
            return "failed", cause, str(job_directory.log_path)
        if name in queued:
            return "queued", "", ""
        # Prefer Slurm's log, which records why a job was killed.
        slurm_log = get_slurm_directory(sweep_directory) / "logs" / f"{job_ids.get(name)}_0_log.out"
        log_file = next((str(log) for log in (slurm_log, job_directory.log_path) if log.exists()), "")
        return "lost", "The job was killed or cancelled, or never started.", log_file

    states = pd.DataFrame(map(get_state, cells["folder"]), columns=["state", "cause", "log"])
    return pd.concat([cells[[*ROW_KEYS, "seed"]], states], axis=1)
