import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keep the tests away from the user's cache and data."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CWBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CWBENCH_DATA", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Samples of the real data sets, which their terms keep out of the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("CWBENCH_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no samples of the real data: set CWBENCH_TEST_DATA")
    return folder
