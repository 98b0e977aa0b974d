import shutil

import pytest

import sfda
from layouts import LAYOUTS, write_layout
from samples import write_suite
from sfda.benchmarks.datasets.splits import SplitLoader


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """Tests that modify it work on a copy."""
    return write_suite(tmp_path_factory.mktemp("data"))


def plan_cell(suite, task="mnist:uci", **options):
    (cell,) = sfda.run(str(suite), suite.parent, "unused", tasks=[task], methods=["nel"], dry_run=True, **options).cells
    return cell


def test_cell_directory_depends_on_settings_and_data_but_not_on_the_data_path(suite, tmp_path):
    suite_copy = shutil.copytree(suite.parent, tmp_path / "copy") / suite.name
    default = plan_cell(suite)
    assert (
        plan_cell(suite_copy).directory == plan_cell(suite, settings={"alpha": "0.90"}).directory == default.directory
    )
    cells = [
        default,
        plan_cell(suite, settings={"alpha": 0.8}),
        plan_cell(suite, settings={"source.epochs": 2}),
        plan_cell(suite, recipe="paper"),
        plan_cell(suite, seeds=[1]),
        plan_cell(suite, arch="digit-cnn"),
    ]
    for domain in ("mnist", "uci"):
        next((suite_copy.parent / domain).rglob("*.png")).unlink()
        cells.append(plan_cell(suite_copy))
    assert len({cell.directory for cell in cells}) == 8


def test_relabelling_a_list_file_without_changing_its_size_changes_the_cell_directory(tmp_path):
    suite = write_suite(tmp_path)
    suite.write_text(suite.read_text().replace("\nuci = {}", '\nuci = { layouts = [["uci.txt"]] }'))
    files, directories = sorted(tmp_path.glob("uci/*/*.png")), set()
    for file in files:
        shutil.copy(file, tmp_path)
    for shift in (0, 1):
        lines = [f"{file.name} {(int(file.parent.name) + shift) % 10}" for file in files]
        (tmp_path / "uci.txt").write_text("\n".join(lines))
        directories.add(plan_cell(suite).directory)
    assert len(directories) == 2


def test_source_training_and_validation_splits_are_disjoint(suite, cpu):
    splits = SplitLoader(plan_cell(suite, "uci+mnist:rest").source, cpu, False)
    training_rows = set(splits.load_source_training().images.rows.tolist())
    validation_rows = set(splits.load_source_validation().images.rows.tolist())
    assert (len(training_rows), len(validation_rows), len(training_rows | validation_rows)) == (378, 42, 420)


def test_each_task_is_assigned_to_the_suite_with_its_domains(tmp_path):
    for name in ("office31", "digit5"):
        write_layout(tmp_path, name, LAYOUTS[name][0])
    grid = {"tasks": ["A:W", "mnist:usps"], "methods": ["source"], "dry_run": True}
    cells = sfda.run(["office31", "digit5"], tmp_path, tmp_path / "out", **grid).cells
    targets = [(cell.identity["suite"], cell.identity["target"]) for cell in cells]
    assert targets == [("office31", "webcam"), ("digit5", "usps")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": ["mnist:svhn"]}, "no domain 'svhn'"),
        ({"tasks": ["mnist:mnist"]}, "a source and a target that differ"),
        ({"tasks": ["mnist"]}, "SOURCE:TARGET"),
        ({"settings": {"ratio": 0.5}}, "None of these methods has a setting 'ratio'"),
        ({"settings": {"source.epochs": 0}}, "greater than 0"),
        ({"resources": {"minuets": 5}}, "minuets"),
        ({"study": "beta"}, "no study 'beta'"),
        ({"data": "nowhere"}, "Not found: mnist"),
        ({"methods": ["tent"], "arch": "vit_tiny_patch16_224"}, "tent needs a network with BatchNorm"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_output_is_written(suite, tmp_path, options, message):
    with pytest.raises(sfda.InputError, match=message):
        sfda.run(str(suite), out=tmp_path / "out", **{"data": suite.parent} | options)
    assert not (tmp_path / "out").exists()
