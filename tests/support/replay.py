"""A CPU emulation of a CUDA graph: record each operation with its tensors, and replay only those operations.

As on a GPU, a step's Python code runs once, and replay ignores a tensor that is rebound after the capture.
So a method that gives the same weights under replay is safe to capture.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These synchronise with the device or copy from the host, which graph capture forbids.
FORBIDDEN = ("_local_scalar_dense", "nonzero", "masked_select", "bincount", "unique", "lift_fresh", "equal")


class Replay(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []
        self.skip_next_replay = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in FORBIDDEN, f"a CUDA graph cannot capture {operation}"
        output = operation(*args, **(kwargs or {}))
        is_view = operation.is_view or torch.Tag.inplace_view in operation.tags
        if operation.namespace == "aten" and not is_view:
            self.operations.append((operation, args, kwargs or {}, output))
        return output

    warm_up, has_synchronised = staticmethod(nullcontext), False

    @contextmanager
    def capture_graph(self):
        """Record the block's operations. Unlike a CUDA capture this executes them, so the first replay is skipped."""
        with self:
            yield
        self.skip_next_replay = True

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, output in [] if self.skip_next_replay else self.operations:
            for recorded, replayed in zip(tree_leaves(output), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(recorded, torch.Tensor) and recorded.data_ptr() != replayed.data_ptr():
                    recorded.copy_(replayed)
        self.skip_next_replay = False
