import os

import pytest
from ranks import Ranks


@pytest.fixture(scope="session")
def _shared_ranks():
    groups = []
    yield groups
    for group in groups:
        group.close()


@pytest.fixture
def ranks(_shared_ranks, tmp_path_factory):
    """Two ranks, or LAZY_TVM_TEST_RANKS, that earlier tests have used, unless one failed."""
    if not _shared_ranks or not _shared_ranks[-1].processes:
        size = int(os.environ.get("LAZY_TVM_TEST_RANKS", 2))
        _shared_ranks.append(Ranks(size, tmp_path_factory.mktemp("ranks")))
    return _shared_ranks[-1]


@pytest.fixture
def own_ranks(tmp_path):
    """Two new ranks, which the test may ruin."""
    group = Ranks(2, tmp_path)
    yield group
    group.close()
