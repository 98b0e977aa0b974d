import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sfda.algorithms.ranking import rank_within_class
from sfda.methods.nel import Ensemble, PseudoLabels, Refinement
from sfda.models.architectures import build_classifier
from sfda.training.cuda_graph import Step


def test_training_mask_includes_top_half_of_each_class():
    confidence = torch.tensor([0.95, 0.6, 0.7, 0.55, 0.8, 0.6])
    labels = torch.tensor([0, 0, 0, 0, 1, 1])
    probabilities = torch.stack([confidence, 1 - confidence], 1).where(labels[:, None] == 0, confidence[:, None])
    assert PseudoLabels(labels, probabilities).get_training_mask(0.9).tolist() == [True, False] * 3


@pytest.mark.parametrize("head_type", ["linear", "bottleneck"])
@pytest.mark.parametrize("fresh_heads", [True, False])
def test_fresh_heads_reinitialises_every_head_parameter(images, head_type, fresh_heads):
    model = build_classifier("digit-cnn-small", list("0123456789"), False, head_type=head_type)
    for member in Ensemble(model, images, images.indices() % 10, Refinement(fresh_heads=fresh_heads)).members:
        pairs = zip(member.get_heads()[0].parameters(), model.get_heads()[0].parameters(), strict=True)
        assert {parameter.equal(source_parameter) for parameter, source_parameter in pairs} == {not fresh_heads}


def test_class_weights_are_clamped_inverse_frequencies(untrained_model, images):
    labels = torch.tensor([0] * 160 + [1] * 39 + [2])
    ensemble = Ensemble(untrained_model, images, labels, Refinement(max_class_weight=15))
    ensemble.train_epoch(0, Step(ensemble.step, images.device))
    assert ensemble.class_weights.tolist() == pytest.approx([20 / 160, 20 / 39] + [15] * 8)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=1))
def test_rank_within_class_matches_stable_sort(pairs):
    ranks, class_sizes = rank_within_class(*torch.tensor(pairs).T)
    for index, (_, label) in enumerate(pairs):
        class_indices = [other for other, (_, other_label) in enumerate(pairs) if other_label == label]
        class_indices.sort(key=lambda other: pairs[other][0])
        assert (ranks[index], class_sizes[index]) == (class_indices.index(index), len(class_indices))
