"""The baselines' losses and pseudo-labels against their formulas, evaluated per image."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from samples import select_subset
from sfda.algorithms import nearest_neighbours
from sfda.evaluation.domain import Domain
from sfda.methods import aad, adacontrast, colearn, nrc, shot, tent
from sfda.models.architectures import build_classifier
from sfda.training.run import RunContext

INDICES, LABELS = torch.tensor([3, 0, 7, 11]), torch.tensor([0, 2, 2, 1])


@pytest.fixture
def logits():
    torch.manual_seed(0)
    return torch.randn(4, 3)


@pytest.fixture
def memory_bank(logits):
    return nearest_neighbours.MemoryBank(F.normalize(torch.randn(12, 5)), torch.randn(12, 3).softmax(1))


def compute_entropy(probabilities):
    return -sum(value * math.log(value) for value in probabilities.tolist())


def find_neighbours(memory_bank, index, count):
    others = [other for other in range(12) if other != index]
    return sorted(others, key=lambda other: -memory_bank.features[index] @ memory_bank.features[other])[:count]


def assert_loss_close(loss, expected):
    assert loss.item() == pytest.approx(float(expected), abs=1e-3)


def test_tent_loss_matches_formula(logits):
    assert_loss_close(tent.compute_tent_loss(logits), sum(map(compute_entropy, logits.softmax(1))) / 4)


@pytest.mark.parametrize("weight", [0, 0.3], ids=["shot-im", "shot"])
def test_shot_loss_matches_formula(logits, weight):
    p = logits.softmax(1)
    total = sum(compute_entropy(p[row]) - weight * p[row, LABELS[row]].log() for row in range(4))
    loss = shot.compute_shot_loss(logits, LABELS, torch.tensor(weight))
    assert_loss_close(loss, total / 4 - compute_entropy(p.mean(0)))


def test_nrc_loss_matches_formula(logits, memory_bank):
    p, total = logits.softmax(1), 0
    for row, index in enumerate(INDICES.tolist()):
        for neighbour in find_neighbours(memory_bank, index, 3):
            expanded = find_neighbours(memory_bank, neighbour, 2)
            total -= (1 if index in expanded else 0.1) * p[row] @ memory_bank.probabilities[neighbour]
            total -= 0.1 * sum(p[row] @ memory_bank.probabilities[other] for other in expanded)
    assert_loss_close(nrc.compute_nrc_loss(p, INDICES, memory_bank, 3, 2), total / 4 - compute_entropy(p.mean(0)))


def test_aad_loss_matches_formula(logits, memory_bank):
    p, total = logits.softmax(1), 0
    for row, index in enumerate(INDICES.tolist()):
        total -= sum(p[row] @ memory_bank.probabilities[other] for other in find_neighbours(memory_bank, index, 3))
        total += 0.4 * sum(p[row] @ p[other] for other in range(4) if other != row)
    assert_loss_close(aad.compute_aad_loss(p, INDICES, memory_bank, 3, torch.tensor(0.4)), total / 4)


def test_adacontrast_loss_matches_formula(logits, memory_bank):
    queries, keys, queue = memory_bank.features.split(4)
    queue_labels, p, total = torch.tensor([0, 1, 2, 2]), logits.softmax(1), 0
    for row, label in enumerate(LABELS):
        positive = (queries[row] @ keys[row] / 0.07).exp()
        negatives = sum((queries[row] @ key / 0.07).exp() for key in queue[queue_labels != label])
        total -= (positive / (positive + negatives)).log() + p[row, label].log()
    loss = adacontrast.compute_adacontrast_loss(logits, LABELS, queries, keys, queue, queue_labels, 0.07)
    assert_loss_close(loss, total / 4 - compute_entropy(p.mean(0)))


def test_shot_pseudo_labels_correct_wrong_label_and_skip_empty_classes():
    features = torch.tensor([[9.0, 0], [8, 1], [9, 1], [0, 9], [1, 8]])
    logits = torch.tensor([[2.0, 0, 1.9], [2, 0, 1.9], [0.9, 1, 0.9], [0, 2, 0], [0, 2, 0]])
    assert shot.compute_centroid_pseudo_labels(features, logits).tolist() == [0, 0, 0, 1, 1]


def test_shot_pseudo_labels_match_reference():
    torch.manual_seed(0)
    features, logits = torch.randn(40, 6), 2 * torch.randn(40, 4)
    points = [F.normalize(torch.cat([row, torch.ones(1)]), dim=0) for row in features]
    weights = logits.softmax(1)
    for _ in range(2):
        centroids = [sum(weights[i, c] * points[i] for i in range(40)) / weights[:, c].sum() for c in range(4)]
        labels = [max(range(4), key=lambda c: F.cosine_similarity(point, centroids[c], 0)) for point in points]
        weights = torch.eye(4)[labels]
    assert shot.compute_centroid_pseudo_labels(features, logits).tolist() == labels


def test_shot_update_matches_reference(target, cpu):
    torch.manual_seed(0)
    model = build_classifier("digit-cnn-small", list("0123456789"), False, head_type="bottleneck")
    images = Domain.from_manifest(select_subset(target, range(16)), model.preprocessing, cpu).images
    settings = shot.METHOD.resolve_settings("paper", ["objects"], {"epochs": 1, "views.flip": False})
    adapted = shot.adapt(model, images, settings, RunContext()).model.network.state_dict()

    inputs = next(images.iter_inference_batches())
    labels = shot.compute_centroid_pseudo_labels(*model.eval().features_and_logits(inputs))
    p = model.train()(inputs).softmax(1)
    entropies = -(p * (p + 1e-5).log()).sum(1)
    (entropies.mean() + p.mean(0) @ (p.mean(0) + 1e-5).log() + 0.3 * F.nll_loss(p.log(), labels)).backward()
    for name, weight in model.network.named_parameters():
        lr = {"backbone": 1e-3, "neck": 1e-2, "head": 0}[name.partition(".")[0]]
        first_nesterov_step = (1 + 0.9) * (weight.grad + 1e-3 * weight)
        torch.testing.assert_close(adapted[name] - weight, -lr * first_nesterov_step, rtol=0.02, atol=2e-6)


def test_colearn_labels_images_where_branches_match_or_exactly_one_is_confident():
    model_probabilities = torch.tensor([[4, 3, 3], [9, 1, 0], [4, 3, 3], [9, 1, 0], [4, 3, 3]]) / 10
    guide_probabilities = torch.tensor([[4, 3, 3], [3, 4, 3], [0, 9, 1], [0, 9, 1], [3, 4, 3]]) / 10
    labels, has_label = colearn.match_or_conf(model_probabilities, guide_probabilities, 0.5)
    assert labels.where(has_label, -1).tolist() == [0, 0, 1, -1, -1]


@given(st.integers(2, 40), st.integers(1, 50), st.integers(1, 200))
def test_neighbour_search_is_independent_of_block_size(image_count, neighbour_count, block_size):
    generator = torch.Generator().manual_seed(image_count)
    features = F.normalize(torch.randn(image_count, 4, generator=generator).double())
    order = (features @ features.T).fill_diagonal_(-2).argsort(descending=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nearest_neighbours, "BLOCK_SIZE", block_size)
        indices = nearest_neighbours.find_nearest_keys(features, features, neighbour_count, torch.arange(image_count))
    assert indices.equal(order[:, : min(neighbour_count, image_count - 1)])


@given(st.integers(1, 40), st.integers(1, 300), st.integers(1, 70), st.booleans())
def test_fp32_neighbour_search_matches_fp64_similarities(query_count, key_count, feature_count, is_transposed):
    torch.manual_seed(query_count)
    queries, keys = (F.normalize(torch.randn(row_count, feature_count)) for row_count in (query_count, key_count))
    exact = queries.double() @ keys.double().T
    indices = nearest_neighbours.find_nearest_keys(queries, keys.T.contiguous().T if is_transposed else keys, 5)
    torch.testing.assert_close(exact.gather(1, indices), exact.topk(min(5, key_count)).values, rtol=0, atol=1e-5)
