import torch
from torch.nn import functional as F

from sfda.algorithms import nearest_neighbours


def test_memory_bank_searches_only_the_first_max_keys(monkeypatch):
    monkeypatch.setattr(nearest_neighbours, "MAX_KEYS", 20)
    torch.manual_seed(0)
    bank = nearest_neighbours.MemoryBank(F.normalize(torch.randn(50, 4)), torch.zeros(50, 2))
    expected = (bank.features @ bank.features.T).fill_diagonal_(-2)[:, :20].topk(3).indices
    assert bank.find_neighbours(torch.arange(50), 3).equal(expected)
