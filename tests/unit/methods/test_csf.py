import torch

from sfda.methods.csf import synthesis
from sfda.models.architectures import build_classifier
from sfda.models.frozen import FrozenNetwork
from sfda.training.run import RunContext


def test_chunks_mix_classes_and_preserve_image_order(untrained_model, cpu, monkeypatch):
    labels, chunk_labels = torch.arange(10).repeat_interleave(3), []
    initial_pixels = (8 * torch.arange(30, dtype=torch.uint8))[:, None, None, None].expand(30, 32, 32, 3)
    step = synthesis.Chunk.step
    monkeypatch.setattr(synthesis.Chunk, "step", lambda self: chunk_labels.append(self.labels.tolist()) or step(self))
    settings = synthesis.Synthesis(steps=1, lr=1e-6, max_chunk=10)
    pixels = synthesis.synthesise_images(untrained_model, initial_pixels, labels, settings, cpu, RunContext())
    assert chunk_labels == [list(range(10))] * 3
    assert pixels.equal(initial_pixels)


def test_resume_reuses_finished_chunks_when_chunk_size_grows(untrained_model, cpu, tmp_path, monkeypatch):
    initial_pixels, labels = torch.randint(256, (12, 32, 32, 3), dtype=torch.uint8), torch.arange(12) % 10

    def run_synthesis(chunk_size, directory):
        monkeypatch.setattr(synthesis, "compute_chunk_size", lambda *_: chunk_size)
        settings, run = synthesis.Synthesis(steps=2), RunContext(directory=directory)
        return synthesis.synthesise_images(untrained_model, initial_pixels, labels, settings, cpu, run)

    expected = run_synthesis(4, tmp_path)
    assert run_synthesis(12, tmp_path).equal(expected)
    assert not run_synthesis(12, None).equal(expected)


def test_chunk_size_shrinks_for_larger_network(untrained_model, cpu):
    small_network_size, large_network_size = (
        synthesis.compute_chunk_size(FrozenNetwork(model, cpu.dtype), synthesis.Synthesis(), cpu)
        for model in (untrained_model, build_classifier("resnet50.tv_in1k", untrained_model.classes, False))
    )
    assert small_network_size == 256
    assert 8 < large_network_size < 64
