"""Benchmark data sets: `fetch_data`, `check_data`, `pack_data`."""

import logging
from dataclasses import replace
from pathlib import Path

import pandas as pd

from sfda.benchmarks.datasets.downloads import fetch_suite
from sfda.benchmarks.datasets.layouts import DomainFiles, find_domain, get_expected_path
from sfda.benchmarks.datasets.splits import SplitLoader
from sfda.benchmarks.planning import Grid, plan_cells
from sfda.benchmarks.suite import Suite
from sfda.runtime.devices import DeviceContext
from sfda.runtime.errors import InputError

log = logging.getLogger(__name__)


def fetch_data(suite: str, data: Path | str) -> dict[str, str]:
    """Download the missing domains of `suite` to `data`. Return instructions for those that need a manual download."""
    return fetch_suite(Suite.load(suite), Path(data))


def check_data(suite: str, data: Path | str) -> pd.DataFrame:
    """Return a row per domain and split: its `state`, count of `images`, `official` count and location (`where`)."""
    suite_config, rows = Suite.load(suite), []
    for name, entry in suite_config.domains.items():
        domain = find_domain(suite_config, name, Path(data))
        if domain is None:
            location = f"expected at {get_expected_path(suite_config, name, Path(data))}"
            rows.append((name, "", "missing", 0, sum(entry.counts), location))
        else:
            rows += [(name, *_check_split(suite_config, domain, split)) for split in range(len(domain.splits))]
    return pd.DataFrame(rows, columns=["domain", "split", "state", "images", "official", "where"])


def _check_split(suite: Suite, domain: DomainFiles, split: int) -> tuple[str, str, int, int, str]:
    has_splits = len(domain.splits) > 1
    name = ("train", "test")[split] if has_splits else "all"
    official_count = sum(domain.official_counts[split : split + 1] if has_splits else domain.official_counts)
    try:
        manifest = domain.read_manifest(split, suite.classes or None)
    except InputError as error:
        return name, "damaged", 0, official_count, str(error)
    image_count = sum(not isinstance(source, Path) or source.exists() for source in manifest.image_sources)
    is_partial = domain.is_incomplete(split, image_count) or image_count < len(manifest)
    return name, "partial" if is_partial else "complete", image_count, official_count, str(domain.splits[split])


def pack_data(suite: str, data: Path | str, *, tasks: list[str] | None = None, skip_unreadable: bool = False) -> None:
    """Decode the images that `tasks` read (default: all tasks of `suite`), and cache them as .beton files."""
    device_context = replace(DeviceContext.from_options("cpu"), loader="ffcv")
    cells = plan_cells([Suite.load(suite)], Path(data), Grid(["source"], "fast", [0], [{}], tasks or []))
    splits = SplitLoader(cells[0].source, device_context, skip_unreadable)
    domains = dict.fromkeys(domain for cell in cells for domain in (*cell.source.domains, *cell.targets))
    # Keep every split open until the end, so that packing one cannot evict another.
    packed_splits = [splits.load_split([domain], split) for domain in domains for split in range(len(domain.splits))]
    log.info("Packed %d images.", sum(len(split_data.images) for split_data in packed_splits))
