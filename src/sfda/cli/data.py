"""`sfda data`: fetch, check, pack."""

from typing import Annotated

from typer import Exit, Option, Typer

import sfda
from sfda.cli import options

app = Typer(help="Download, check and pack the benchmark data sets.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def fetch(suites: options.Suites, data: options.Data) -> None:
    """Download, verify and unpack the data sets. Print instructions for those that need a manual download."""
    missing = {f"{suite} {name}": text for suite in suites for name, text in sfda.fetch_data(suite, data).items()}
    for name, instructions in missing.items():
        print(f"{name}: {instructions}")
    print(f"Domains still missing: {len(missing)}." if missing else f"Every domain is in {data}.")
    raise Exit(1 if missing else 0)


@app.command()
def check(suites: options.Suites, data: options.Data) -> None:
    """Compare each domain's image count with the official count."""
    from tabulate import tabulate

    for suite in suites:
        print(suite, tabulate(sfda.check_data(suite, data).to_dict("records"), "keys"), "", sep="\n")


@app.command()
def pack(
    suites: options.Suites,
    data: options.Data,
    tasks: Annotated[str, Option(metavar="S:T,...", help="Pack only the domains that these tasks read.")] = "",
    skip_unreadable: options.SkipUnreadable = False,
) -> None:
    """Write FFCV's .beton files ahead of a sweep. Jobs would otherwise do it on first use."""
    from sfda.data.cache.eviction import get_cache_directory

    for suite in suites:
        sfda.pack_data(suite, data, tasks=options.split_commas(tasks), skip_unreadable=skip_unreadable)
    print(f"Packed in {get_cache_directory()}.")
