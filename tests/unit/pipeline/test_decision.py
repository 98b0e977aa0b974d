import pytest
import torch

from sfda.algorithms.active_learning import UserLabelBatch
from sfda.algorithms.posterior import PosteriorSettings
from sfda.pipeline.selection import decision
from sfda.pipeline.selection.candidates import Selection
from synthetic_evidence import make_evidence


def compute_statistics(evidence, labels):
    return decision.compute_statistics(evidence, PosteriorSettings(), evidence.logits[0].argmax(1), labels, True, 0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_names", [True, False])
def test_corrections_are_accepted_and_collapsed_or_rotated_predictions_are_rejected(has_names, seed):
    labels, evidence = make_evidence([60] * 4, seed, signal=1.8, has_names=has_names)
    candidates = {"corrected": labels, "collapsed": labels * 0, "rotated": (labels + 1) % 4}
    log_odds = {
        name: decision.compute_log_odds(compute_statistics(evidence, candidate), decision.load_coefficients())
        for name, candidate in candidates.items()
    }
    assert log_odds["corrected"] > 0 > max(log_odds["collapsed"], log_odds["rotated"])


def test_there_is_one_coefficient_per_statistic():
    labels, evidence = make_evidence([20] * 3, 0)
    assert decision.load_coefficients().keys() == {"intercept", *compute_statistics(evidence, labels)}


def test_only_the_fitted_rule_has_a_code_digest():
    assert Selection(rule="agreement").code_digest == decision.compute_decision_digest() != ""
    assert Selection(rule="last").code_digest == ""


def test_held_out_labels_give_the_log_odds_of_a_beta_posterior():
    labels = UserLabelBatch(torch.arange(3), torch.tensor([0, 1, 2]))
    right, wrong = labels.labels, (labels.labels + 1) % 3
    expected = torch.tensor(15.0).log().item()  # P(Beta(4, 1) > 1/2) = 15/16
    assert labels.compute_gain_log_odds(wrong, right) == pytest.approx(expected)
    assert labels.compute_gain_log_odds(right, wrong) == pytest.approx(-expected)
    assert labels.compute_gain_log_odds(right, right) == pytest.approx(0, abs=1e-6)
