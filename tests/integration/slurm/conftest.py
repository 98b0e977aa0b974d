from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest

import samples
import sfda
from samples import SHORT_SETTINGS, to_set_flags, wait_until, write_suite

METHOD_FILE = Path(samples.__file__).with_name("fault_injection.py")


@dataclass
class SweepHarness:
    suite: Path
    fault_directory: Path
    output_directory: Path

    def build_arguments(self, seeds):
        paths = (self.suite, "--data", self.suite.parent, "--out", self.output_directory, "--methods", METHOD_FILE)
        grid = ("--tasks", "mnist:uci", "--seeds", seeds, *to_set_flags(SHORT_SETTINGS["nel"]))
        return ["run", *paths, *grid, "--gpus", "0", "--cpus", "1", "--checkpoint-seconds", "0"]

    def inject_faults(self, type_by_seed):
        for seed, fault_type in type_by_seed.items():
            (self.fault_directory / str(seed)).write_text(fault_type)

    def wait_until_hanging(self, seed):
        """Return the Slurm job id of the cell with `seed`, once it has reached its `hang` fault."""
        file = self.fault_directory / f"{seed}.hanging"
        return wait_until(lambda: file.exists() and file.read_text())

    def read_results(self):
        return pd.read_csv(self.output_directory / "results.csv").drop(columns="seconds")

    def read_logs(self):
        return "".join(file.read_text() for file in self.output_directory.rglob("log.txt"))

    def get_states(self):
        return sfda.status(self.output_directory)["state"].tolist()


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    (tmp_path / "faults").mkdir()
    monkeypatch.setenv("FAULT_DIRECTORY", str(tmp_path / "faults"))
    return SweepHarness(write_suite(tmp_path / "data"), tmp_path / "faults", tmp_path / "out")
