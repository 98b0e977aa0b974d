"""A result is valid only for the pixels, labels, settings, source model and method code that produced it."""

from PIL import Image, ImageOps

import sfda
from sfda.benchmarks.reporting.tables import MISSING


def run_sweep(suite, **options):
    grid = {"tasks": ["mnist:uci"], "methods": ["source"], "resources": {"max_parallel": 1}} | options
    return sfda.run(str(suite), suite.parent, suite.parents[1] / "out", **grid)


def test_overwriting_images_reruns_the_cell(suite):
    (original_accuracy,) = run_sweep(suite).results["accuracy"]
    for file in suite.parent.glob("uci/*/*.png"):
        with Image.open(file) as image:
            ImageOps.invert(image).save(file)
    (inverted_accuracy,) = run_sweep(suite).results["accuracy"]
    assert inverted_accuracy < original_accuracy


def test_editing_a_module_that_a_method_file_imports_reruns_the_cell(suite, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from my_helper import edit_model\n"
        "from sfda.runtime.settings import Settings\n"
        "from sfda.methods.base import Adapted, Method\n"
        "METHOD = Method(Settings, {'fast': {}}, lambda model, *_: Adapted(edit_model(model.clone())))\n"
    )
    accuracies = []
    for statement in ("pass", "model.reset_heads()"):
        (tmp_path / "my_helper.py").write_text(f"def edit_model(model):\n    {statement}\n    return model\n")
        accuracies += run_sweep(suite, methods=[str(tmp_path / "mine.py")]).results["accuracy"].tolist()
    assert len(accuracies) == 2
    assert accuracies[1] < accuracies[0]


def test_results_of_an_outdated_source_recipe_get_a_separate_marked_row(suite):
    run_sweep(suite, tasks=["mnist:uci", "uci:mnist"])
    suite.write_text(suite.read_text().replace("epochs = 6", "epochs = 2"))
    sweep = run_sweep(suite)
    rows = [line for line in sfda.table(sweep.out).splitlines() if line.startswith("source (fast)")]
    assert sorted(("‡" in row, row.count(MISSING)) for row in rows) == [(False, 2), (True, 2)]


def test_skipped_image_marks_the_result_partial_and_restoring_it_reruns_the_cell(suite):
    file = next(suite.parent.glob("uci/*/*.png"))
    content = file.read_bytes()
    file.write_bytes(content[:20])
    assert run_sweep(suite, skip_unreadable=True).results["partial"].tolist() == [True]
    file.write_bytes(content)
    assert run_sweep(suite, skip_unreadable=True).results["partial"].tolist() == [False]
