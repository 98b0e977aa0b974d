"""Run every kernel launch through Triton's argument binding and compiler, without a GPU.

The interpreter accepts kernels that the compiler rejects, and an argument equal to 1 compiles differently.
"""

import os
import tempfile
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from sfda.kernels import (
    batch_norm,
    compilation,
    confidence,
    frozen_norm,
    layer_norm,
    negative_loss,
    roll,
    space_to_depth,
    total_variation,
    two_head_loss,
    views,
)
from sfda.kernels.norm_passes import Epilogue

pytestmark = pytest.mark.skipif(bool(os.environ.get("TRITON_INTERPRET")), reason="the interpreter compiles nothing")


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def binaries(request, monkeypatch):
    target, cubins, launch = GPUTarget("cuda", request.param, 32), [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: target.arch, get_current_stream=lambda _: 0
    )

    def compile_only(kernel, *args, warmup, **kwargs):
        cubins.append(launch(kernel, *args, warmup=True, **kwargs).asm["cubin"])

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return cubins


SHAPES = pytest.mark.parametrize(
    ("batch_size", "class_count", "dtype"), [(1, 2, torch.float32), (32, 7, torch.bfloat16), (128, 1000, torch.float16)]
)


@SHAPES
def test_nel_kernels_compile(binaries, batch_size, class_count, dtype):
    logits, index = torch.zeros(3, batch_size, class_count, dtype=dtype), torch.zeros(batch_size, dtype=torch.long)
    buffer = torch.zeros(10, batch_size, class_count)
    negative_loss.negative_loss_triton(logits, index, index, torch.ones(class_count), 1, 1)
    confidence.record_logits_triton(buffer, index[0], index, logits)
    confidence.refine_labels_triton(buffer, index, 0.9)
    assert len(binaries) == 4


@SHAPES
def test_two_head_loss_compiles(binaries, batch_size, class_count, dtype):
    logits, weights = torch.zeros(2, batch_size, class_count, dtype=dtype), two_head_loss.LossWeights(1, 1, 1)
    two_head_loss.two_head_loss_triton(logits, weights)
    two_head_loss.two_head_loss_triton(logits, weights, torch.zeros(batch_size, dtype=torch.long), logits.float())
    assert len(binaries) == (4 if class_count == 1000 else 2)


@pytest.mark.parametrize(("side", "size", "dtype"), [(32, 32, torch.float32), (256, 224, torch.bfloat16)])
def test_image_kernels_compile(binaries, side, size, dtype):
    pixels, transforms = torch.zeros(2, side, side, 3, dtype=torch.uint8), torch.zeros(1, 2, views.TRANSFORM_SIZE.value)
    images = views.make_views_triton(pixels, torch.arange(2), transforms, (size, size), (0, 0, 0), (1, 1, 1), dtype)[0]
    total_variation.total_variation_triton(images.requires_grad_()).backward()
    space_to_depth.space_to_depth_triton(roll.roll_triton(images.float(), torch.arange(2), dtype), 3).sum().backward()
    assert len(binaries) == 7


ACTIVATIONS = pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 1, 1, 1), torch.float32), ((4, 512, 7, 7), torch.bfloat16)]
)
POOLED = Epilogue(True, (3, 2, 1))


def run_backward(outputs):
    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])


@ACTIVATIONS
def test_frozen_norm_compiles(binaries, shape, dtype):
    x, norm = torch.zeros(shape, dtype=dtype, requires_grad=True), frozen_norm.FrozenNormState(*torch.ones(4, shape[1]))
    for arguments in [
        (frozen_norm.FrozenNormState(*norm[:2]),),
        (norm,),
        (norm, x, Epilogue(True)),
        (norm, None, POOLED),
    ]:
        run_backward(frozen_norm.frozen_norm_triton(x, *arguments))
    assert len(binaries) == 13


@ACTIVATIONS
def test_batch_norm_compiles(binaries, shape, dtype):
    x, layer = torch.zeros(shape, dtype=dtype, requires_grad=True), torch.nn.BatchNorm2d(shape[1])
    for residual, epilogue, output_count in [
        (None, Epilogue(), 1),
        (None, Epilogue(True), 1),
        (x, Epilogue(True), 2),
        (None, POOLED, 2),
    ]:
        run_backward(batch_norm.batch_norm_triton(x, layer, residual, epilogue)[:output_count])
    with torch.no_grad():
        batch_norm.batch_norm_triton(x, layer.eval(), None, POOLED)
    assert len(binaries) == 26


@pytest.mark.parametrize(("shape", "dtype"), [((1, 1), torch.float32), ((4, 197, 768), torch.bfloat16)])
def test_layer_norm_compiles(binaries, shape, dtype):
    x, ones = torch.zeros(shape, dtype=dtype), torch.ones(shape[-1])
    for before in [(), (x.float(),), (x, ones)]:
        layer_norm.layer_norm_triton(x, layer_norm.LayerNormState(ones, ones, 1e-6), dtype, *before)
    assert len(binaries) == 3


def test_resnet_layers_share_compiled_kernels(binaries):
    for shape in [(2, 64, 56, 56), (3, 256, 14, 14), (32, 2048, 7, 7)]:
        x = torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)
        run_backward(batch_norm.batch_norm_triton(x, torch.nn.BatchNorm2d(shape[1]), None, Epilogue(True))[:1])
    assert len(set(binaries)) == 6


def test_triton_cache_is_moved_off_a_network_file_system(binaries, tmp_path, monkeypatch):
    (tmp_path / "local").mkdir()
    (tmp_path / "mounts").write_text(f"disk / ext4 rw 0 0\nserver:/home {tmp_path}/my\\040home nfs4 rw 0 0\n")
    monkeypatch.setattr(compilation, "MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "local"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "my home" / "triton"))
    with compilation.ensure_local_triton_cache():
        compilation.probe_kernel[1,](torch.zeros(1, dtype=torch.int32))
    assert [file.relative_to(tmp_path).parts[0] for file in tmp_path.rglob("*.cubin")] == ["local"]
    assert triton.knobs.cache.dir == str(tmp_path / "my home" / "triton")

    shared_directory = next((tmp_path / "local").iterdir())
    shared_directory.chmod(0o777)
    with compilation.ensure_local_triton_cache():
        assert triton.knobs.cache.dir != str(shared_directory)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "on disk"))
    with compilation.ensure_local_triton_cache():
        assert triton.knobs.cache.dir == str(tmp_path / "on disk")
