"""Data set downloads from a web server on loopback."""

import hashlib
import http.server
import shutil
import tarfile
import threading
from functools import partial

import gdown
import pytest

import sfda
from samples import run_cli, write_suite


@pytest.fixture
def download_site(tmp_path):
    """A suite file and the server's root directory, which holds `mnist` as a zip and `uci` as a tar.gz."""
    server_root = write_suite(tmp_path / "server_root").parent
    for name, archive_format in [("mnist", "zip"), ("uci", "gztar")]:
        shutil.make_archive(server_root / name, archive_format, server_root, name)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=server_root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        base_url = f"http://127.0.0.1:{server.server_port}"
        (tmp_path / "mine.toml").write_text(f"""
            arch = "digit-cnn-small"
            domains = {{ mnist.counts = [300], uci.counts = [1797], other.by_hand = "Contact the authors." }}
            [[downloads]]
            url = "{base_url}/mnist.zip?raw=true"
            hash = "md5:{hashlib.md5((server_root / "mnist.zip").read_bytes()).hexdigest()}"
            domains = ["mnist"]
            [[downloads]]
            url = "{base_url}/uci.tar.gz"
            domains = ["uci"]
        """)
        yield str(tmp_path / "mine.toml"), server_root
        server.shutdown()


def test_fetch_downloads_available_domains_and_check_counts_their_images(download_site, tmp_path):
    suite, server_root = download_site
    process = run_cli("data", "fetch", suite, "--data", tmp_path / "data")
    assert (process.returncode, process.stdout.splitlines()[0]) == (1, f"{suite} other: Contact the authors.")
    report = sfda.check_data(suite, tmp_path / "data")
    assert report[["state", "images"]].to_numpy().tolist() == [["complete", 300], ["partial", 120], ["missing", 0]]
    shutil.rmtree(server_root)
    assert list(sfda.fetch_data(suite, tmp_path / "data")) == ["other"]


def test_corrupt_downloads_create_no_domain_and_a_retry_succeeds(download_site, tmp_path):
    suite, server_root = download_site
    contents = {file: file.read_bytes() for file in (server_root / "mnist.zip", server_root / "uci.tar.gz")}
    for file, content in contents.items():
        file.write_bytes(content[: len(content) // 2])
    instructions = sfda.fetch_data(suite, tmp_path / "data")
    assert "MD5 hash" in instructions["mnist"]
    assert "damaged" in instructions["uci"]
    assert set(sfda.check_data(suite, tmp_path / "data")["state"]) == {"missing"}
    for file, content in contents.items():
        file.write_bytes(content)
    assert list(sfda.fetch_data(suite, tmp_path / "data")) == ["other"]


def test_manual_download_replaces_a_dead_link(download_site, tmp_path):
    suite, server_root = download_site
    (server_root / "uci.tar.gz").rename(tmp_path / "manual download")
    assert f"save it as {tmp_path / 'data' / 'uci.tar.gz'}" in sfda.fetch_data(suite, tmp_path / "data")["uci"]
    (tmp_path / "manual download").rename(tmp_path / "data" / "uci.tar.gz")
    assert list(sfda.fetch_data(suite, tmp_path / "data")) == ["other"]


def test_archive_cannot_write_outside_the_data_directory(download_site, tmp_path):
    suite, server_root = download_site
    with tarfile.open(server_root / "uci.tar.gz", "w:gz") as archive:
        archive.add(suite, "../../escaped")
    assert "outside the destination" in sfda.fetch_data(suite, tmp_path / "data")["uci"]
    assert not (tmp_path / "escaped").exists()


class TruncatedResponseHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "2000")
        self.end_headers()
        self.wfile.write(bytes(1000))


def test_truncated_drive_download_gives_instructions_and_leaves_no_partial_file(tmp_path, monkeypatch):
    suite, download = tmp_path / "mine.toml", gdown.download
    suite.write_text("""
        arch = "digit-cnn-small"
        domains = { mnist = {}, uci = {} }
        downloads = [{ url = "https://drive.google.com/uc?id=digits", name = "digits.zip" }]
    """)
    with http.server.HTTPServer(("127.0.0.1", 0), TruncatedResponseHandler) as server:
        (thread := threading.Thread(target=server.handle_request, daemon=True)).start()
        local_url = f"http://127.0.0.1:{server.server_port}/digits.zip"
        monkeypatch.setattr(gdown, "download", lambda _, output, **options: download(local_url, output, **options))
        assert "yourself" in sfda.fetch_data(str(suite), tmp_path / "data")["mnist"]
        thread.join(10)
        assert not thread.is_alive(), "the server received no request"
    assert not [file for file in (tmp_path / "data").rglob("*") if file.stat().st_size]
