"""Planning and collation of a large sweep: 18 PACS tasks x 4 methods x 28 seeds, or 2,016 cells."""

import pytest

import sfda
from sfda.benchmarks.planning import record_plan
from sfda.benchmarks.suite import Suite
from sfda.benchmarks.sweep_directory import SweepDirectory
from sfda.runtime.files import write_json

PACS, METHODS = Suite.load("pacs"), ["source", "nel", "csf", "dmcd"]


@pytest.fixture
def data_root(tmp_path):
    for name, domain in PACS.domains.items():
        (tmp_path / name).mkdir()
        for index in range(domain.counts[0]):
            (tmp_path / name / f"{index}.jpg").touch()
    return tmp_path


def plan_sweep(data_root):
    sweep = sfda.run("pacs", data_root, data_root / "out", methods=METHODS, seeds=range(28), dry_run=True)
    record_plan(SweepDirectory(sweep.out), [PACS], sweep.unfinished)
    return sweep


def test_planning(timer, data_root):
    timer.measure_time("planning 2,016 cells", "sfda", lambda: plan_sweep(data_root))


def test_collation(timer, data_root):
    sweep, job = plan_sweep(data_root), "collating 2,016 cells into results.csv and tables"
    scores = {"adapted": {"overall": 70.0, "class_mean": 70.0, "per_class": dict.fromkeys(PACS.classes, 70.0)}}
    result = {"format": 1, "accuracy": 70.0, "seconds": 9.0, "metric": "overall", "device": "fake", "partial": []}
    for cell in sweep.cells:
        cell_fields = {"settings": cell.settings, "scores": {target.name: scores for target in cell.targets}}
        write_json(sweep.out / cell.directory / "result.json", result | cell_fields)
    timer.measure_time(job, "sfda", lambda: (sweep.results, sfda.table(sweep.out)))
    assert len(sweep.results) == 2016
