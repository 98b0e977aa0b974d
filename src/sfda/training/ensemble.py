"""An ensemble whose members run concurrently, each on its own CUDA stream."""

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from sfda.models.classifier import Classifier


class Members(nn.Module):
    def __init__(self, members: Sequence[Classifier]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        is_cuda = next(self.parameters()).is_cuda
        self.streams = [torch.cuda.Stream() for _ in members] if is_cuda else []

    def __iter__(self) -> Iterator[Classifier]:
        return iter(cast(Sequence[Classifier], self.members))

    def forward(self, views: Tensor) -> Tensor:
        """Return logits [members, batch, classes]. `views` holds one view per member, or one view for all.

        Autograd runs each backward pass on the stream of its forward pass. Keep a reference to `views` until then:
        the caching allocator does not track reads from those streams.
        """
        views = views.expand(len(self.members), *views.shape[1:])
        if not self.streams:
            return torch.stack([member(view) for member, view in zip(self.members, views, strict=True)])
        main_stream = torch.cuda.current_stream()
        logits = []
        for member, view, stream in zip(self.members, views, self.streams, strict=True):
            stream.wait_stream(main_stream)
            with torch.cuda.stream(stream):
                logits.append(member(view))
        for stream in self.streams:
            main_stream.wait_stream(stream)
        return torch.stack(logits)
