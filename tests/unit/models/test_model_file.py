import pytest
import safetensors.torch
import torch
import torchvision

from samples import has_equal_weights
from sfda import load_model
from sfda.models.architectures import build_classifier
from sfda.models.heads import Mixture
from sfda.models.io.model_file import save_model
from sfda.runtime.errors import InputError
from sfda.training.run import RunContext

CLASSES = ["b", "ä", "c d"]


@pytest.fixture
def model():
    return build_classifier("digit-cnn-small", CLASSES, False)


@pytest.mark.parametrize("is_mixture", [False, True])
@pytest.mark.parametrize(
    ("arch", "head_type"),
    [
        ("digit-cnn", "linear"),
        ("digit-cnn-small", "two-deep-heads"),
        ("test_resnet", "two-heads"),
        ("test_vit", "linear"),
    ],
)
def test_save_and_load_round_trip(tmp_path, cpu, arch, head_type, is_mixture):
    model = build_classifier(arch, CLASSES, False, head_type=head_type).copy_to_device(cpu).eval()
    if is_mixture:
        second_network = build_classifier(arch, CLASSES, False, head_type=head_type).network
        model.network = Mixture([model.network, second_network], torch.tensor([0.7, 0.3]))
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert (loaded.classes, loaded.preprocessing, loaded.arch) == (CLASSES, model.preprocessing, arch)
    assert has_equal_weights(loaded, model)


def test_saved_weights_load_into_plain_torchvision(tmp_path):
    model = build_classifier("resnet18.tv_in1k", CLASSES, False).eval()
    plain = torchvision.models.resnet18(num_classes=3).eval()
    save_model(model, tmp_path / "model.safetensors")
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    inputs = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(plain(inputs), model(inputs))


def test_non_finite_weights_are_not_saved(tmp_path, model):
    model.head_parameters()[0].detach()[0, 0] = torch.inf
    with pytest.raises(InputError, match="non-finite weights"):
        save_model(model, tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_negative_infinite_mask_is_saved_in_models_and_checkpoints(tmp_path, model):
    model.network.register_buffer("mask", torch.tensor([0, -torch.inf]))
    save_model(model, tmp_path / "model.safetensors")
    assert safetensors.torch.load_file(tmp_path / "model.safetensors")["mask"].equal(model.network.mask)
    assert list(RunContext(0, tmp_path, checkpoint_seconds=0).epochs("stage", 2, model=model)) == [0, 1]
    assert (tmp_path / "stage.checkpoint").exists()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:5000], "not a valid model file"),
        (lambda content: content.replace(b'"digit-cnn-small"', b'"custom"'.ljust(17)), "has a custom architecture"),
        (lambda content: b"", "not a valid model file"),
        (lambda content: content.replace(b'"sfda_format":"1"', b'"sfda_format":"9"'), "newer sfda"),
        (
            lambda content: content.replace(b"digit-cnn-small", b"hf-hub:who/what"),
            "Unknown architecture 'hf-hub:who/what'",
        ),
    ],
)
def test_invalid_model_file_is_rejected_with_its_cause(tmp_path, model, corrupt, message):
    file = tmp_path / "model.safetensors"
    save_model(model, file)
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_model(file)
