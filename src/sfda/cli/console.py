"""Progress and messages, all on stderr."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console

if TYPE_CHECKING:
    from sfda.training.run import Epoch

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class ConsoleHandler(logging.Handler):
    """A logging handler that prints above any progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage(), style={"WARNING": "yellow", "ERROR": "red"}.get(record.levelname))


@contextmanager
def show_progress() -> Iterator[Callable[["Epoch"], None]]:
    """Yield an observer that shows a progress bar per stage on a terminal, and otherwise logs a line per epoch."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeRemainingColumn

    from sfda.training.run import log_epoch

    if not console.is_terminal:
        yield log_epoch
        return
    bar_columns = BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn()
    columns = "{task.description}", *bar_columns, "{task.fields[summary]}"
    task_ids: dict[str, TaskID] = {}
    with Progress(*columns, console=console, redirect_stdout=False) as bars:

        def update_bar(epoch: "Epoch") -> None:
            if epoch.stage not in task_ids:
                task_ids[epoch.stage] = bars.add_task(epoch.stage, total=epoch.of, summary="")
            bars.update(task_ids[epoch.stage], completed=epoch.number, summary=epoch.summary)

        yield update_bar
