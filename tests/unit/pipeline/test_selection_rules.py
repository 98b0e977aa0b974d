import pytest
import torch

from sfda.pipeline.selection.candidates import find_best_candidate, score_ensv, score_rankme, score_v_measure

CLUSTERS = torch.eye(3).repeat_interleave(10, 0)
FEATURES = CLUSTERS + 0.01 * torch.randn(30, 3, generator=torch.Generator().manual_seed(0))
COLLAPSED = torch.tensor([[99.0, 0, 0]]).expand(30, 3)


def test_v_measure_prefers_predictions_that_follow_the_clusters():
    assert score_v_measure([(FEATURES, CLUSTERS.roll(1, 1)), (FEATURES, COLLAPSED)]) == pytest.approx([1, 0])


def test_rankme_is_the_effective_rank():
    assert score_rankme([(CLUSTERS, CLUSTERS), (COLLAPSED, CLUSTERS)]) == pytest.approx([3, 1], abs=1e-4)


def test_ensv_is_agreement_with_the_average():
    assert score_ensv([(FEATURES, logits) for logits in (9 * CLUSTERS, 9 * CLUSTERS, COLLAPSED)]) == pytest.approx(
        [1, 1, 1 / 3]
    )


def test_tie_selects_the_later_model():
    assert find_best_candidate({"source": 1, "epoch 1": 1, "last": 0.5}) == "epoch 1"
