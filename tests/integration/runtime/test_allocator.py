import platform
import subprocess
import sys

import pytest

SCRIPT = """
import contextlib, sys, psutil, sfda, sfda.cli

def measure_retained_megabytes():
    rss_before = psutil.Process().memory_info().rss
    blocks = [b"x" * 30_000_000 for _ in range(10)]
    del blocks
    return (psutil.Process().memory_info().rss - rss_before) / 1e6

model_file, directory = sys.argv[1:]
sfda.predict(model_file, directory, device="cpu")
sfda.adapt(model_file, directory, method="adabn", device="cpu")
assert (retained := measure_retained_megabytes()) < 100, f"library calls retain {retained} of 300 MB"

sys.argv = ["sfda", "--help"]
with contextlib.suppress(SystemExit):
    sfda.cli.main()
assert (retained := measure_retained_megabytes()) > 200, f"the command line retains {retained} of 300 MB"
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_command_line_tunes_malloc_and_library_calls_do_not(model_file, target_directory):
    subprocess.run([sys.executable, "-c", SCRIPT, model_file, target_directory], check=True)
