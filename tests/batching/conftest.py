import pytest

import hilt


@pytest.fixture
def sess():
    """A session whose graph is the default one for the length of the test."""
    with hilt.Graph().as_default() as graph, hilt.Session(graph) as session:
        yield session


@pytest.fixture
def alone(sess):
    """Another session on that graph, with resources of its own, whose streams step one by one."""
    with hilt.Session(sess.graph) as session:
        yield session
