import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sfda.benchmarks.datasets.protocols import PROTOCOLS, select_indices

LABELS = random.Random(0).sample([name for name in "abcdef" for _ in range(200)] + ["a"] * 50, 1250)


def count_classes(protocol, seed="0"):
    return Counter(LABELS[index] for index in select_indices(protocol, LABELS, seed))


def test_each_protocol_has_its_class_distribution():
    assert set(count_classes("balanced").values()) == {200}
    tail, dominant = count_classes("tail"), count_classes("dominant")
    assert max(tail.values()) / min(tail.values()) == pytest.approx(20, abs=1)
    assert max(dominant.values()) / dominant.total() == pytest.approx(0.9, abs=0.005)
    assert (len(count_classes("half")), len(count_classes("one-class")), count_classes("few").total()) == (3, 1, 300)


def test_seed_determines_the_largest_class():
    assert len({count_classes("tail", str(seed)).most_common(1)[0][0] for seed in range(10)}) > 2


@given(st.sampled_from(PROTOCOLS), st.lists(st.sampled_from("abcd"), min_size=1), st.text())
def test_selected_indices_are_non_empty_unique_and_sorted(protocol, labels, seed):
    indices = select_indices(protocol, labels, seed)
    assert indices
    assert indices == sorted(set(indices) & set(range(len(labels))))
