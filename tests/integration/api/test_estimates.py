"""Duration estimates and progress output."""

import re
import subprocess
import sys

import pytest

import sfda
from samples import SHORT_SETTINGS, run_cli, to_set_flags
from sfda.api.adaptation import resolve_method_settings
from sfda.methods import find_method
from sfda.training.run import Epoch
from sfda.training.time_estimate import Countdown


def test_dry_run_prints_image_count_and_duration(model_file, target_directory, tmp_path):
    arguments = ("--model", model_file, "--images", target_directory, "--out", tmp_path / "out")
    assert "Found 200 images. Adapting will take about" in run_cli("adapt", *arguments, "--dry-run", check=True).stdout
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", ["shot", "nel", "dmcd", "consensus"])
def test_estimated_workload_matches_measured_image_count(model, target, monkeypatch, method):
    batch_sizes, forward = [], type(model.network[0]).forward

    def record_batch_size(layer, inputs):
        outputs = forward(layer, inputs)
        if layer.in_channels == 3 and outputs.requires_grad:
            batch_sizes.append(len(inputs))
        return outputs

    monkeypatch.setattr(type(model.network[0]), "forward", record_batch_size)
    sfda.adapt(model, target, method=method, settings=SHORT_SETTINGS[method])
    settings = resolve_method_settings(model, method, "fast", SHORT_SETTINGS[method])
    stages = find_method(method).work(settings, 200, model)
    assert batch_sizes
    assert sum(work.training_images for work in stages.values()) == pytest.approx(sum(batch_sizes), rel=0.2)


def test_countdown_includes_later_stages():
    epochs = []
    countdown = Countdown(epochs.append, {"refine": 40, "final": 10, "report": 2})
    countdown(Epoch("refine", 1, 4, {}, None))
    countdown(Epoch("final", 5, 5, {}, None))
    assert [epoch.seconds_left for epoch in epochs] == [42, 2]


NON_LINUX_SCRIPT = """
import os, sys
sys.modules["triton"] = None
import loky, numpy, torch  # these check the platform name, so import them first
for name in ("sched_getaffinity", "sysconf"):
    delattr(os, name)
from sfda.cli import main
main()
"""


def test_adapt_runs_without_triton_or_linux_only_calls(model_file, target_directory, tmp_path):
    arguments = ["--model", model_file, "--images", target_directory, "--out", tmp_path, "--method", "csf"]
    flags = to_set_flags(SHORT_SETTINGS["csf"])
    process = subprocess.run(
        [sys.executable, "-c", NON_LINUX_SCRIPT, "adapt", *arguments, *flags], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert '"triton": null' in (tmp_path / "result.json").read_text()
    assert re.search(r"Found 200 images\..*\nrefine 1/3 [^\n]* left\)", process.stderr, re.DOTALL)
