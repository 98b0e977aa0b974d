import pytest
import torch

from sfda.algorithms.knn_graph import KnnGraph
from sfda.algorithms.nearest_neighbours import find_neighbour_indices
from sfda.methods.consensus.refinement import Smoother, balance_probabilities


def make_clusters(*sizes):
    torch.manual_seed(0)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return labels, KnnGraph.from_features(4 * torch.eye(16)[labels] + 0.1 * torch.randn(len(labels), 16), len(sizes))


def test_agreement_is_one_along_clusters_and_for_a_single_class():
    labels, graph = make_clusters(30, 20)
    assert graph.compute_agreement(labels) == pytest.approx(1, abs=0.01)
    assert graph.compute_agreement(labels * 0) == pytest.approx(1)
    assert graph.compute_expected_agreement(torch.full((50, 2), 0.5)) == pytest.approx(0.5)


def test_balancing_ignores_absent_classes():
    probabilities = torch.tensor([[0.75, 0.24, 0.01]]).expand(5, 3)
    assert balance_probabilities(probabilities, 1, 0.25)[0].tolist() == pytest.approx([0.495, 0.495, 0.01])
    assert balance_probabilities(probabilities, 1, 0)[0].tolist() == pytest.approx([1 / 3] * 3)


def test_balancing_recovers_a_mispredicted_cluster_without_splitting_a_large_one():
    def smooth_labels(first_class, *sizes):
        probabilities = torch.stack([first_class, 1 - first_class], 1)
        return Smoother(make_clusters(*sizes)[1], probabilities, 0.2)(probabilities)[0].argmax(1).tolist()

    assert smooth_labels(torch.tensor([0.95] * 40 + [0.6] * 40), 40, 40) == [0] * 40 + [1] * 40
    assert smooth_labels(torch.tensor([0.95, 0.6] * 50 + [0.05] * 15), 100, 15) == [0] * 100 + [1] * 15


def test_neighbour_search_is_limited_to_max_keys():
    features = torch.nn.functional.normalize(torch.randn(30, 5))
    similarities = (features @ features.T).fill_diagonal_(-2)
    assert find_neighbour_indices([features], 3, max_keys=12).equal(similarities[:, :12].topk(3).indices)
