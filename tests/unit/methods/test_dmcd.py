import copy

import pytest
import torch

from sfda.methods.dmcd import method as dmcd
from sfda.methods.dmcd.head_pairs import to_source_architecture, to_two_heads
from sfda.training.run import RunContext


def test_derived_heads_differ_and_merge_into_original_head(untrained_model):
    pair, inputs = to_two_heads(untrained_model).train(), torch.randn(4, 3, 32, 32)
    pair.heads.eval()  # disables dropout; batch statistics give an untrained network features of unit scale
    first_logits, second_logits = pair.compute_head_logits(pair.extract_features(inputs))
    assert not torch.allclose(first_logits, second_logits, atol=0.01)
    torch.testing.assert_close(
        to_source_architecture(pair, untrained_model).train()(inputs), untrained_model.train()(inputs)
    )


def test_confident_count_per_class_is_clamped_to_balance_interval():
    labels = torch.tensor([0] * 70 + [1] * 24 + [2] * 8 + [3] * 18)
    logit_margins = torch.linspace(6, 2, 120)
    probabilities = (torch.eye(4)[labels] * logit_margins[:, None]).softmax(1).expand(2, -1, -1)
    pseudo_labels, is_confident = dmcd.select_confident(probabilities, ratio=0.5, balance=0.1)  # 12 to 18 per class
    assert pseudo_labels.equal(labels)
    assert is_confident.nonzero()[:, 0].tolist() == [*range(18), *range(70, 82), *range(94, 102), *range(102, 114)]


@pytest.mark.parametrize(("hand_over", "decay"), [(0, 0.95), (100, 0)])
def test_strong_model_is_averaged_with_or_replaced_by_weak_model(untrained_model, images, hand_over, decay):
    strong, weak = to_two_heads(untrained_model), to_two_heads(untrained_model)
    initial = copy.deepcopy(strong)
    settings = dmcd.Dmcd(epochs=1, batch_size=16, min_steps=2, hand_over=hand_over)
    dmcd.run_self_training(strong, weak, images, settings, RunContext(), lambda: untrained_model)
    for name, weight in strong.named_parameters():
        initial_weight, weak_weight = initial.get_parameter(name), weak.get_parameter(name)
        assert not weak_weight.equal(initial_weight)
        torch.testing.assert_close(weight, decay * initial_weight + (1 - decay) * weak_weight)
    assert all(map(torch.equal, strong.buffers(), (initial if decay else weak).buffers()))


def test_self_training_step_runs_no_redundant_backbone_pass(untrained_model, images):
    settings = dmcd.Dmcd(consistency_weight=0)
    trainer = dmcd.AdversarialTrainer(to_two_heads(untrained_model), settings, steps=1, matching=True)
    forward_calls, backward_calls = [], []
    trainer.pair.body.register_forward_hook(lambda *_: forward_calls.append(1))
    next(trainer.pair.body.parameters()).register_hook(lambda _: backward_calls.append(1))
    trainer.run_self_training_step(next(images.batches(torch.arange(8)[None], [settings.views] * 2)), torch.arange(8))
    assert (len(forward_calls), len(backward_calls)) == (2 + 1 + 4, 1 + 0 + 4)  # steps A, B and C
