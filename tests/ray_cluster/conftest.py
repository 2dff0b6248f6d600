"""Each module starts its own Ray and stops it, so that no other test shares a process with one."""

import pytest

from local_ray import local_ray


@pytest.fixture(scope="module")
def one_node():
    with local_ray(cpus=2):
        yield
