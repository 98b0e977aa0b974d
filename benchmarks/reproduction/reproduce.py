"""Run the plan's sweeps in order within a time limit, then update the results file and the manual's tables.

python reproduce.py DATA MINUTES [--plan FILE] [--runs DIR] [--results FILE] [--page FILE]
"""

import logging
import re
import signal
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import pandas as pd
import typer
from tabulate import tabulate

import sfda
from sfda.benchmarks.reporting.tables import MISSING, find_shared_overrides, format_method_label
from sfda.benchmarks.suite import Suite, Task
from sfda.benchmarks.sweep_directory import METHOD_KEYS, RESULT_COLUMNS, ROW_KEYS, SweepDirectory
from sfda.runtime.files import write_csv, write_text
from sfda.runtime.gpus import list_usable_gpus

log = logging.getLogger("sfda")

ROOT = Path(__file__).parents[2]
CELL_KEYS = [*ROW_KEYS, "seed"]
STORED_COLUMNS = [name for name in RESULT_COLUMNS if name != "outdated"] + ["commit"]
TABLES_PATTERN = re.compile(r"(?<=<!-- make reproduce writes from here -->\n).*(?=<!-- to here -->)", re.DOTALL)


class TimeLimitReached(BaseException):
    """Raised on SIGALRM and SIGTERM."""


def main(
    data: Path,
    minutes: float,
    plan: Path = ROOT / "benchmarks/reproduction/plan.toml",
    runs: Path = ROOT / "runs/reproduce",
    results: Path = ROOT / "benchmarks/results/accuracy.csv",
    page: Path = ROOT / "docs/results.md",
) -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    commit, device_type = get_commit(), "gpu" if list_usable_gpus() else "cpu"
    for signal_number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(signal_number, raise_time_limit)
    signal.setitimer(signal.ITIMER_REAL, max(60 * minutes, 1e-3))
    try:
        for sweep_options in tomllib.loads(plan.read_text())["sweep"]:
            if device_type in sweep_options.pop("on", [device_type]):
                run_missing_cells(sweep_options | {"data": data, "out": runs}, read_results(results))
                merge_results(results, runs, commit)
    except TimeLimitReached:
        log.info("Stopped at the time limit (minutes=%g) or by SIGTERM. Run the same command to resume.", minutes)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        rows = merge_results(results, runs, commit)
        write_text(page, TABLES_PATTERN.sub(lambda _: render_markdown(rows), page.read_text("utf-8")))
    print(f"{results} has {len(rows)} rows.")


def raise_time_limit(*_: object) -> None:
    raise TimeLimitReached


def get_commit() -> str:
    """Return the short hash of HEAD, followed by + if a tracked .py or .toml file is modified."""

    def run_git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    is_modified = run_git("status", "--porcelain", "--untracked-files=no", "--", "*.py", "*.toml")
    return (run_git("rev-parse", "--short=7", "HEAD") or "unknown") + "+" * bool(is_modified)


def run_missing_cells(sweep_options: dict[str, Any], rows: pd.DataFrame) -> None:
    try:
        cells = sfda.run(dry_run=True, **sweep_options).cells
    except sfda.InputError as error:
        log.info("Skipping a sweep: %s", error)
        return
    keys = [*CELL_KEYS, "settings_id"]
    stored_identities = set(rows[keys].itertuples(index=False, name=None))
    if missing := [cell for cell in cells if tuple(cell.identity[key] for key in keys) not in stored_identities]:
        tasks = dict.fromkeys("{source}:{target}".format_map(cell.identity) for cell in missing)
        sfda.run(**sweep_options | {"tasks": list(tasks), "seeds": sorted({cell.source.seed for cell in missing})})


def read_results(results_path: Path) -> pd.DataFrame:
    if not results_path.exists():
        return pd.DataFrame(columns=STORED_COLUMNS)
    return pd.read_csv(results_path, dtype={"commit": str, "settings_id": str}).fillna({"variant": ""})


def merge_results(results_path: Path, sweep_directory: Path, commit: str) -> pd.DataFrame:
    """Add the sweep's rows to `results_path`. An existing row is replaced only if its `settings_id` differs."""
    rows = read_results(results_path)
    if (sweep_directory / "plans").is_dir():
        new_rows = SweepDirectory(sweep_directory).collate_results().query("outdated == ''").assign(commit=commit)
        rows = pd.concat([frame for frame in (rows, new_rows[STORED_COLUMNS]) if len(frame)] or [rows])
        rows = rows.drop_duplicates([*CELL_KEYS, "settings_id"]).drop_duplicates(CELL_KEYS, keep="last")
        write_csv(results_path, rows := rows.sort_values(CELL_KEYS))
    return rows


def render_markdown(rows: pd.DataFrame) -> str:
    """Render one table per suite and reduction (its `suite.` overrides)."""
    reductions = [" ".join(re.findall(r"(?<!\S)suite\.\S+", variant)) for variant in rows["variant"]]
    blocks = []
    for (name, reduction), cells in rows.assign(reduction=reductions).groupby(["suite", "reduction"]):
        suite, shared_overrides = Suite.load(str(name)), find_shared_overrides(cells)
        table = pd.DataFrame([format_row(group, suite, shared_overrides) for _, group in cells.groupby(METHOD_KEYS)])
        table = table[[*table.columns.drop(["device", "commit"]), "device", "commit"]].fillna(MISSING)
        title = f"### {name}, reduced: `{reduction}`" if reduction else f"### {name}"
        blocks += [title, tabulate(table.to_dict("records"), "keys", "pipe", disable_numparse=True)]
    return "".join(f"\n{block}\n" for block in blocks) + "\n"


def format_row(cells: pd.DataFrame, suite: Suite, shared_overrides: list[str]) -> dict[str, str]:
    cell = cells.iloc[0].to_dict()
    overrides = [word for word in (cell["recipe"], *cell["variant"].split()) if word not in ("fast", *shared_overrides)]
    row = {"method": f"`{' '.join([format_method_label(cell), *overrides])}`"}
    for (source, target), seeds in cells.groupby(["source", "target"]):
        task = Task(tuple(str(source).split("+")), tuple(str(target).split("+")))
        heading = " ".join(suite.get_column_headings(task).values()) + ("*" if seeds["tuning"].any() else "")
        deviation = f" ± {seeds['accuracy'].std():.1f} (n={len(seeds)})" if len(seeds) > 1 else ""
        marker = "†" if seeds["partial"].any() else ""
        row[heading] = f"{seeds['accuracy'].mean():.1f}{deviation}{marker} / {seeds['source_accuracy'].mean():.1f}"
    return row | {column: ", ".join(sorted(set(cells[column]))) for column in ("device", "commit")}


if __name__ == "__main__":
    typer.run(main)
