"""Device selection, with mocked GPUs and drivers."""

import pytest
import torch

from sfda.runtime.devices import DeviceContext
from sfda.runtime.errors import InputError
from sfda.training.cuda_graph import create_graph_recorder

V100, A100, L40, FUTURE = (7, 0), (8, 0), (8, 9), (13, 0)
OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")


@pytest.fixture
def mock_gpus(monkeypatch):
    def patch_cuda(*capabilities, builds="sm_75 sm_80 sm_86 sm_90a sm_120"):
        def get_capability(device):
            capability = capabilities[device if isinstance(device, int) else torch.device(device).index]
            if isinstance(capability, Exception):
                raise capability
            return capability

        monkeypatch.setattr(torch.cuda, "is_available", lambda: OLD_DRIVER not in capabilities)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", get_capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)

    return patch_cuda


@pytest.mark.parametrize(
    ("capability", "cause"), [(OLD_DRIVER, "too old"), (V100, "capability 7.0"), (FUTURE, "capability 13.0")]
)
def test_unusable_gpu_is_reported_once(mock_gpus, caplog, capability, cause):
    mock_gpus(capability)
    with pytest.raises(InputError, match=f"{cause}.*install a PyTorch"):
        DeviceContext.from_options("cuda")
    assert DeviceContext.from_options().device.type == "cpu"
    assert [cause in message for message in caplog.messages] == [True]


def test_first_usable_gpu_is_selected(mock_gpus):
    mock_gpus(V100, L40, A100)
    assert DeviceContext.from_options().device == DeviceContext.from_options("cuda").device == torch.device("cuda:1")
    mock_gpus(FUTURE, builds="sm_90 compute_120")
    assert DeviceContext.from_options().device == torch.device("cuda:0")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU would run the probe kernel of the mocked one")
@pytest.mark.parametrize(("index", "cause"), [(1, "capability 8.0"), (2, "C compiler")])
def test_gpu_without_triton_support_runs_plain_pytorch(mock_gpus, caplog, index, cause):
    mock_gpus(None, V100, A100)  # the A100's probe kernel fails to launch, since there is no GPU
    assert [create_graph_recorder(torch.device("cuda", index)) for _ in range(2)] == [None, None]
    assert [cause in message for message in caplog.messages] == [True]


def test_plain_mode_disables_tf32(monkeypatch):
    monkeypatch.setenv("SFDA_PLAIN", "1")
    initial_precision = torch.backends.cudnn.conv.fp32_precision
    assert initial_precision == "tf32"
    with DeviceContext.from_options().activate():
        assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert torch.backends.cudnn.conv.fp32_precision == initial_precision
