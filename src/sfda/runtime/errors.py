"""User errors and their formatting."""

from collections.abc import Iterable


class InputError(ValueError):
    """Invalid user input. The command line prints it and exits with status 2."""


def format_truncated_list(items: Iterable[object], limit: int = 10, separator: str = ", ") -> str:
    """Join the first `limit` items, followed by the number of items omitted."""
    names = [str(item) for item in items]
    suffix = [f"and {len(names) - limit} more"] if len(names) > limit else []
    return separator.join(names[:limit] + suffix)
