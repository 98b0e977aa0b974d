import pytest

from samples import write_suite


@pytest.fixture
def suite(tmp_path):
    return write_suite(tmp_path / "data")
