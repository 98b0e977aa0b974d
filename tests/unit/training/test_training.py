import os

import pytest
import torch

from sfda.kernels.dispatch import uses_triton
from sfda.runtime.devices import DeviceContext
from sfda.runtime.errors import InputError
from sfda.training.cuda_graph import Step, create_graph_recorder
from sfda.training.optimiser import Optimisation, Optimiser
from sfda.training.run import RunContext


@pytest.mark.parametrize(("schedule", "factors"), [("constant", [1, 1]), ("cosine", [1, 0.5]), ("poly", [1, 6**-0.75])])
def test_learning_rate_schedule_continues_after_loading(schedule, factors):
    backbone, head = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    settings, saved_state = Optimisation(lr=0.1, head_lr=1, weight_decay=0, schedule=schedule), None
    for _ in factors:
        optimiser = Optimiser(settings, [backbone], [head], steps=2)
        if saved_state:
            optimiser.load_state_dict(saved_state)
        optimiser.minimise(-(backbone + head).sum())  # with a constant gradient, Adam's step is the learning rate
        saved_state = optimiser.state_dict()
    assert [backbone.item(), head.item()] == pytest.approx([0.1 * sum(factors), sum(factors)], rel=1e-4)


def test_shared_stage_is_computed_once_and_shares_its_time_and_history(tmp_path):
    calls = []

    def compute_stage(run):
        calls.append(run._started)
        run._started -= 100
        for _ in run.epochs("shared", 2):
            run.report(loss=1)
        return {"value": torch.rand(3)}

    runs = [RunContext(0, tmp_path / name, tmp_path / "shared") for name in "abc"]
    values = [run.stage("shared", compute_stage, key)["value"] for run, key in zip(runs, "xxy", strict=True)]
    assert len(calls) == 2
    assert values[0].equal(values[1])
    assert all(len(run.history) == 2 and run.seconds >= 100 for run in runs)


def test_non_finite_state_is_not_checkpointed(tmp_path):
    weights = torch.zeros(1)

    def run_training():
        for epoch in RunContext(0, tmp_path, checkpoint_seconds=0).epochs("stage", 3, weights=weights):
            weights.fill_([1, torch.nan][epoch])

    with pytest.raises(InputError, match="diverged: some weights are not finite"):
        run_training()
    assert next(RunContext(0, tmp_path).epochs("stage", 3, weights=weights)) == 1
    assert weights.item() == 1


@pytest.mark.gpu
@pytest.mark.parametrize("synchronises", [False, True])
def test_step_is_captured_unless_it_synchronises(synchronises):
    counter = torch.zeros((), device="cuda")
    step = Step(lambda: counter.add_(counter.item() + 1 if synchronises else counter + 1), counter.device)
    assert [step().item() for _ in range(5)] == [1, 3, 7, 15, 31]
    assert (step.recorder is None) == synchronises


def test_plain_mode_disables_bf16_kernels_and_graphs(monkeypatch, device):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert DeviceContext.from_options("cpu").dtype == torch.bfloat16
    assert uses_triton(torch.zeros(1, device=device))
    monkeypatch.setenv("SFDA_PLAIN", "1")
    assert DeviceContext.from_options().dtype == torch.float32
    assert not uses_triton(torch.zeros(1, device=device))
    assert create_graph_recorder(torch.device("cuda")) is None


def test_candidates_are_saved_only_with_a_checkpoint_and_restored_on_resume(tmp_path):
    def run_training(run, stop_after=None):
        layer = torch.nn.Linear(1, 1)
        for epoch in run.epochs("stage", 4, layer=layer):
            layer.bias.detach().fill_(epoch + 1)
            run.offer(lambda: layer)
            run.checkpoint_seconds = 0 if epoch == 1 else 1000
            assert len(list(tmp_path.iterdir())) == (3 if epoch > 1 else 0)
            if epoch == stop_after:
                break
        return {name: weights["bias"].item() for name, weights in run.load_candidates().items()}

    run_training(RunContext(0, tmp_path, max_candidates=3), stop_after=2)
    assert run_training(RunContext(0, tmp_path, max_candidates=3)) == {"epoch 1": 1, "epoch 2": 2, "epoch 3": 3}


def truncate_file(file):
    os.truncate(file, file.stat().st_size // 2)


def zero_middle_block(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    file.write_bytes(content)


@pytest.mark.parametrize("corrupt", [truncate_file, zero_middle_block])
@pytest.mark.parametrize("name", ["first/finished.stage", "second.checkpoint", "1.offer"])
def test_corrupt_checkpoint_is_recomputed(tmp_path, name, corrupt, caplog):
    def run_training(directory):
        run = RunContext(0, directory, checkpoint_seconds=0, max_candidates=2)
        layer = torch.nn.Linear(100, 100, bias=False)
        first = run.stage("first", lambda _: {"weight": torch.rand(100, 100)})
        layer.load_state_dict(first)
        for _ in run.epochs("second", 3, layer=layer):
            layer.weight.detach().add_(torch.rand(100, 100))
            run.offer(lambda: layer)
            run.report(loss=1)
        assert len(run.history) == 3
        return torch.stack([state["weight"] for state in (first, layer.state_dict(), *run.load_candidates().values())])

    expected = run_training(tmp_path)
    corrupt(tmp_path / name)
    assert run_training(tmp_path).equal(expected)
    assert f"{tmp_path / name} is corrupt" in caplog.text
