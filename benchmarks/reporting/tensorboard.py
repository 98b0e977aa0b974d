"""TensorBoard logs of a cell, written after each epoch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from sfda.runtime.errors import InputError

ScalarLogger = Callable[[str, float, int], None]  # (name, value, epoch)


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise InputError('--tensorboard needs the package tensorboard: pip install ".[tensorboard]"')


@contextmanager
def open_scalar_logger(directory: Path | None) -> Iterator[ScalarLogger]:
    """Yield a function that logs a scalar to `directory`, or a no-op if `directory` is None."""
    if directory is None:
        yield lambda *_: None
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(directory), flush_secs=10) as writer:
        yield writer.add_scalar
