"""Cache listing and clearing: `cache`. This module does not import torch."""

from datetime import datetime

import pandas as pd

from sfda.data.cache.eviction import delete_unused, list_entries


def cache(*, clear: bool = False) -> pd.DataFrame:
    """Return the cache entries, most recently used first: `kind`, `origin`, `bytes`, `last_used` and `in_use`.

    `clear` first deletes every entry that no running job is using.
    """
    if clear:
        delete_unused()
    rows = [
        (entry.kind, entry.origin, entry.size, datetime.fromtimestamp(int(entry.last_used)), entry.in_use)
        for entry in reversed(list_entries())
    ]
    return pd.DataFrame(rows, columns=["kind", "origin", "bytes", "last_used", "in_use"])
