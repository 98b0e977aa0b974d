"""Download, verification and extraction of a suite's data."""

import logging
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

from sfda.benchmarks.datasets.layouts import find_domain
from sfda.benchmarks.suite import Download, Suite
from sfda.runtime.errors import InputError

log = logging.getLogger(__name__)


def fetch_suite(suite: Suite, data_root: Path) -> dict[str, str]:
    """Download `suite`'s missing domains, and return manual instructions for each one that is still missing."""
    data_root.mkdir(parents=True, exist_ok=True)
    error_messages: dict[str, str] = {}
    with FileLock(data_root / f".{suite.name}.lock"):
        missing_domains = {name for name in suite.domains if _is_domain_missing(suite, name, data_root)}
        if missing_domains and suite.terms:
            log.info("Terms of %s: %s", suite.name, suite.terms)
        for download in suite.downloads:
            if requested_domains := missing_domains & set(download.domains or suite.domains):
                try:
                    _download_and_extract(download, data_root)
                except InputError as error:
                    error_messages |= dict.fromkeys(requested_domains, str(error))
    return {
        name: error_messages.get(name) or entry.by_hand or f"Put it in {data_root / suite.folders[0] / name}."
        for name, entry in suite.domains.items()
        if _is_domain_missing(suite, name, data_root) or name in error_messages
    }


def _is_domain_missing(suite: Suite, name: str, data_root: Path) -> bool:
    domain = find_domain(suite, name, data_root)
    if domain is None or len(domain.splits) < len(domain.official_counts):
        return True
    # An interrupted download can leave a list file without its images, or images without their labels.
    downloads = [download for download in suite.downloads if name in (download.domains or suite.domains)]
    return any(_get_marker_path(download, data_root).exists() for download in downloads)


def _get_marker_path(download: Download, data_root: Path) -> Path:
    return data_root / download.folder / f".{download.filename}.unfinished"


def _download_and_extract(download: Download, data_root: Path) -> None:
    import gdown
    import pooch

    directory = data_root / download.folder
    directory.mkdir(parents=True, exist_ok=True)
    _get_marker_path(download, data_root).touch()

    def download_from_drive(url: str, path: str, _: object) -> None:
        with Path(path).open("wb") as stream:  # with a path argument, gdown leaves a partial file on failure
            gdown.download(url, stream, timeout=60)

    is_drive_url = download.url.startswith("https://drive.google.com/")
    downloader = download_from_drive if is_drive_url else pooch.HTTPDownloader(progressbar=True, timeout=60)
    instructions = f"Download {download.url} yourself, save it as {directory / download.filename}, and run this again."
    log.info("Fetching %s", download.url)
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        path = Path(pooch.retrieve(download.url, download.hash, download.filename, directory, downloader=downloader))
    except (OSError, ValueError, gdown.DownloadError) as error:
        raise InputError(f"{error}\n{instructions}") from None
    if path.name.endswith((".zip", ".tar", ".tar.gz")):
        try:
            _extract_archive(path, directory)
        except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
            path.replace(path.with_name(f"{path.name}.damaged"))
            raise InputError(f"{path} is damaged ({error}).\n{instructions}") from None
    _get_marker_path(download, data_root).unlink()


def _extract_archive(path: Path, directory: Path) -> None:
    """Extract `path` via a hidden directory, so that no partly extracted domain is visible. Overwrite no file."""
    with tempfile.TemporaryDirectory(dir=directory, prefix=".unpacking-") as temporary_directory:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as zip_archive:
                zip_archive.extractall(temporary_directory)
        else:
            with tarfile.open(path) as tar_archive:
                tar_archive.extractall(temporary_directory, filter="data")
        _move_new_entries(Path(temporary_directory), directory)


def _move_new_entries(source: Path, destination: Path) -> None:
    for entry in source.iterdir():
        if not (destination / entry.name).exists():
            shutil.move(entry, destination)
        elif entry.is_dir():
            _move_new_entries(entry, destination / entry.name)
