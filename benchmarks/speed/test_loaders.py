"""Image decoding and augmentation. `eager` is the papers' PIL pipeline, with one worker per core."""

import importlib.util
import os
import shutil
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from lower_bounds import measure_bandwidth
from sfda.data.cache.eviction import get_cache_directory
from sfda.data.samplers import make_shuffled_batches
from sfda.data.sources.reader import read_manifest
from sfda.evaluation.domain import Domain
from sfda.kernels.views import make_views_reference
from sfda.methods import nel
from sfda.models.architectures import build_classifier, get_default_preprocessing
from sfda.training.cuda_graph import Step
from synthetic_data import write_images

HAS_GPU, CORE_COUNT = torch.cuda.is_available(), len(os.sched_getaffinity(0))
# Each architecture's image count and image side length.
DATASETS = {"digit-cnn": (8192, 28), "resnet18.tv_in1k": (2048 if HAS_GPU else 128, 500), "resnet50": (64, 3500)}
# Importing FFCV here would change torch's thread count.
FFCV = pytest.param("ffcv", marks=pytest.mark.skipif(not importlib.util.find_spec("ffcv"), reason="needs FFCV"))


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return {arch: write_images(tmp_path_factory.mktemp("images"), *sizes) for arch, sizes in DATASETS.items()}


def load_images(directory, arch, device_context, variant="sfda"):
    device_context = replace(device_context, loader="ffcv" if variant == "ffcv" else "resident")
    return Domain.from_manifest(read_manifest(directory), get_default_preprocessing(arch), device_context).images


def build_pil_epoch(directory, transform, device):
    dataset = ImageFolder(directory, transform)
    loader = DataLoader(dataset, 32, num_workers=CORE_COUNT, persistent_workers=True, pin_memory=HAS_GPU)
    return lambda: [inputs.to(device, non_blocking=True).shape for inputs, _ in loader]


@pytest.mark.parametrize("arch", DATASETS)
@pytest.mark.parametrize("variant", ["sfda", "cached", "eager"])
def test_decoding(timer, device_context, directories, arch, variant):
    def decode_images():
        if variant != "cached":
            shutil.rmtree(get_cache_directory(), ignore_errors=True)
        load_images(directories[arch], arch, device_context)

    job = "decoding {} files of {} px".format(*DATASETS[arch])
    if variant != "eager":
        return timer.measure_time(job, variant, decode_images)
    transform = T.Compose([T.Resize(get_default_preprocessing(arch).stored_shape), T.PILToTensor()])
    run_epoch = build_pil_epoch(directories[arch], transform, device_context.device)
    return timer.measure_time(job, variant, run_epoch, reference=decode_images)


@pytest.mark.parametrize("arch", ["digit-cnn", "resnet18.tv_in1k"])
@pytest.mark.parametrize("variant", ["sfda", FFCV, "eager", "compiled"])
def test_three_views(timer, device_context, directories, monkeypatch, arch, variant):
    preprocessing, device = get_default_preprocessing(arch), device_context.device
    if variant == "compiled":
        monkeypatch.setattr("sfda.data.images.make_views", torch.compile(make_views_reference, dynamic=False))
    if variant == "eager":
        geometry = [T.RandomResizedCrop(preprocessing.size), T.RandomRotation(15), T.RandomHorizontalFlip()]
        colour = [T.RandomApply([T.ColorJitter(0.64, 0.64, 0.64, 0.16)], 0.8), T.RandomGrayscale(0.2)]
        blur, normalise = T.RandomApply([T.GaussianBlur(3)]), T.Normalize(preprocessing.mean, preprocessing.std)
        view = T.Compose([*geometry, *colour, blur, T.ToTensor(), normalise])
        run_epoch = build_pil_epoch(directories[arch], lambda image: torch.stack([*map(view, [image] * 3)]), device)
    else:
        images, views = load_images(directories[arch], arch, device_context, variant), [nel.Refinement().views] * 3

        def run_epoch():
            return [batch.views().shape for batch in images.batches(make_shuffled_batches(images.indices(), 32), views)]

    job = f"loading 3 views of 32 x {preprocessing.size} px"
    timer.measure_time(job, variant, run_epoch, DATASETS[arch][0] // 32)
    if variant == "sfda":
        byte_count = 32 * 3 * (preprocessing.resize**2 + 3 * preprocessing.size**2 * device_context.dtype.itemsize)
        timer.record_time(job, "floor", byte_count / measure_bandwidth(device))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["sfda", FFCV])
def test_resident_or_streamed_epoch(timer, device_context, directories, variant):
    arch = "resnet18.tv_in1k"
    images = load_images(directories[arch], arch, device_context, variant)
    model = build_classifier(arch, list("abcdefg"), False).copy_to_device(device_context)
    ensemble = nel.Ensemble(model, images, images.indices() % 7, nel.Refinement())
    step = Step(ensemble.step, images.device)
    timer.measure_time("NEL epoch, resnet18, resident or streamed", variant, lambda: ensemble.train_epoch(0, step))
