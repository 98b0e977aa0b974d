import os
import subprocess
import sys

import pytest

from samples import SHORT_SETTINGS, run_cli, to_set_flags

FLAGS_SCRIPT = """
import os, torch
from sfda.runtime.devices import DeviceContext
from sfda.runtime.torch_flags import set_cudnn_autotuning

cudnn, operations = torch.backends.cudnn, [torch.backends.cudnn.conv, torch.backends.cuda.matmul]
def get_flags():
    return [operation.fp32_precision for operation in operations], cudnn.deterministic, cudnn.benchmark

torch.backends.fp32_precision, cudnn.deterministic, cudnn.benchmark = "tf32", True, True
for plain, precision in [("0", "tf32"), ("1", "ieee")]:
    os.environ["SFDA_PLAIN"] = plain
    with DeviceContext.from_options().activate(), set_cudnn_autotuning(True):
        assert get_flags() == ([precision] * 2, True, False), get_flags()
    assert get_flags() == (["tf32"] * 2, True, True), get_flags()
torch.backends.fp32_precision = "ieee"
assert torch.backends.cuda.matmul.fp32_precision == "ieee"
"""


@pytest.mark.gpu
def test_gpu_adapts_without_a_c_compiler(tmp_path, model_file, target_directory):
    environment = os.environ | {"CC": str(tmp_path / "none"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    arguments = ["--model", model_file, "--images", target_directory, "--out", tmp_path / "out", "--method", "nel"]
    process = run_cli(
        "adapt", *arguments, "--device", "cuda", *to_set_flags(SHORT_SETTINGS["nel"]), env=environment, check=True
    )
    assert process.stderr.count("Running plain PyTorch") == 1


def test_torch_flags_of_the_caller_are_respected_and_restored():
    subprocess.run([sys.executable, "-c", FLAGS_SCRIPT], check=True)  # torch cannot reset some flags
