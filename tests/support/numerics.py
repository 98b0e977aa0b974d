import torch
from hypothesis import strategies as st

dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
seeds = st.integers(0, 2**31)
class_counts = st.sampled_from([2, 3, 7, 10, 31, 32, 33, 65, 345, 1000])


def assert_near(actual, exact, dtype=torch.float32):
    """Assert that `actual` is within the rounding error of `dtype`, relative to the largest value of `exact`."""
    relative_tolerance = max(2 * torch.finfo(dtype).eps, 1e-4)
    min_tolerance = torch.finfo(dtype).smallest_normal if dtype == torch.float16 else 1e-7
    exact = exact.detach().cpu().double()
    atol = relative_tolerance * exact.abs().max().item() + min_tolerance
    torch.testing.assert_close(actual.detach().cpu().double(), exact, rtol=0, atol=atol)


def make_leaf_pair(tensor, device):
    """Return a leaf copy of `tensor` on `device` for the kernel, and one in float64 for the reference."""
    return tensor.to(device, copy=True).requires_grad_(), tensor.double().requires_grad_()


def move_to_device(device, *tensors):
    return [None if tensor is None else tensor.to(device) for tensor in tensors]
