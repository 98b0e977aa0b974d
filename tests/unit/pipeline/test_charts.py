import numpy as np
import torch

from sfda.pipeline.reports.charts import compute_tsne


def test_tsne_neighbours_share_a_label(target):
    points = torch.from_numpy(compute_tsne(torch.from_numpy(np.stack(target.image_sources)).flatten(1).float()))
    nearest_indices = torch.cdist(points, points).fill_diagonal_(torch.inf).argmin(1).tolist()
    assert sum(target.labels[index] == label for index, label in zip(nearest_indices, target.labels, strict=True)) > 180
