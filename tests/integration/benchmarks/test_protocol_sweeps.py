import csv
import io
import json

import pytest

import sfda
from samples import SHORT_SETTINGS, run_cli
from sfda.benchmarks.datasets.protocols import PROTOCOLS


@pytest.mark.long
def test_protocol_table_reports_the_harmed_count_and_the_worst_loss(suite, tmp_path):
    output_directory = tmp_path / "out"
    grid = ("--tasks", "mnist:uci", "--methods", "source,adabn", "--protocol", "all", "--max-parallel", 1)
    run_cli("run", suite, "--data", suite.parent, "--out", output_directory, *grid, check=True)
    results = sfda.run(str(suite), suite.parent, output_directory, tasks=["mnist:uci"], methods=["source"]).results
    losses = results.query("method == 'adabn'").set_index("protocol").eval("source_only - accuracy")
    assert set(losses.index) == set(PROTOCOLS)
    assert losses["one-class"] > 1

    lines = csv.reader(io.StringIO(sfda.table(output_directory, "csv")))
    rows = {line[0]: line for line in lines if line}  # the last table's rows overwrite those of earlier tables
    assert rows["Method"][-3:] == ["Cases", "Harmed", "Worst loss"]
    assert rows["source (fast)"][-3:] == ["10 of 10", "0", "0.0"]
    assert rows["adabn (fast)"][-3:] == ["10 of 10", str((losses > 1).sum()), f"{losses.max():.1f}"]
    assert results.query("method == 'adabn' and protocol == 'open-set'")["threshold_h_score"].item() > 0


def test_open_set_h_score_is_positive_only_with_labels(suite, tmp_path):
    grid = {"tasks": ["mnist:uci"], "methods": ["consensus"], "settings": SHORT_SETTINGS["consensus"]}
    sweep = sfda.run(
        str(suite), suite.parent, tmp_path / "out", protocol="open-set", labels=[0, 30, "30-random"], **grid
    )
    results = [json.loads((sweep.out / cell.directory / "result.json").read_text()) for cell in sweep.cells]
    assert [result["labels_used"] for result in results] == [0, 30, 30]
    assert results[0]["h_score"] == 0 < min(results[1]["h_score"], results[2]["h_score"])
    assert len(sfda.load_model(sweep.out / sweep.cells[0].source.directory / "model.safetensors").classes) == 7
    assert all(fragment in sfda.table(sweep.out) for fragment in ("labels=30-random", "H-score"))
