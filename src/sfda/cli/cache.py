"""`sfda cache`."""

from typing import Annotated

from rich.filesize import decimal
from typer import Option, Typer

import sfda

app = Typer()


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Delete every entry that no running job is using.")] = False,
) -> None:
    """Show or clear the cache of decoded images and features."""
    from tabulate import tabulate

    from sfda.data.cache.eviction import get_cache_directory, get_size_limit

    entry_table = sfda.cache(clear=clear)
    rows = [
        (decimal(entry["bytes"]), "in use" if entry["in_use"] else entry["last_used"], entry["kind"], entry["origin"])
        for entry in entry_table.to_dict("records")
    ]
    if rows:
        print(tabulate(rows, ["size", "last used", "kind", "origin"], disable_numparse=True), end="\n\n")
    total_bytes = int(entry_table["bytes"].sum())
    print(f"{get_cache_directory()} holds {decimal(total_bytes)}. Its limit is {decimal(get_size_limit(total_bytes))}.")
