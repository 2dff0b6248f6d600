"""Two nodes on this machine, one of which is lost; then Ray itself."""

import contextlib
import ipaddress

import numpy as np
import psutil
import pytest
import ray
import ray_models as models
from ray.cluster_utils import Cluster
from ray_models import SILERO

import hilt
import hilt.ray
from assets import fetch
from hilt import errors
from local_ray import private_home


@pytest.fixture
def cluster():
    with private_home():
        nodes = Cluster()
        try:
            nodes.add_node(include_dashboard=False, resources={"slot": 1, "near": 1})
            nodes.add_node(resources={"slot": 1, "far": 1})
            nodes.connect()
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def node_of(link):
    return models.inside(link, lambda actor: ray.get_runtime_context().get_node_id())


def listening_addresses():
    found = set()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {it.laddr.ip for it in process.net_connections() if it.status == psutil.CONN_LISTEN}
    return [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in found]


def test_state_crosses_nodes_and_outlives_one(cluster):
    model, audio, [far_node] = fetch("silero_vad"), models.frames()[200:230], cluster.worker_nodes
    expected = models.local_silero(audio)
    near, far = (hilt.ray.Session(model, num_cpus=0, resources={name: 1}) for name in ["near", "far"])
    pool = hilt.ray.StreamPool(model, *SILERO, workers=2, resources={"slot": 1})
    assert node_of(near._link) != node_of(far._link) == far_node.node_id
    assert {address.is_loopback for address in listening_addresses()} == {True}

    state = models.ZEROS
    for index, frame in enumerate(audio[:20]):
        feeds = {"input": frame, "state": state, "sr": 16000}
        probability, state = [near, far][index % 2].run(["output", hilt.keep("stateN")], feeds)
        results = pool.step_many({key: {"input": frame} for key in "ab"})
        np.testing.assert_array_equal([probability, *results.values()], [expected[index]] * 3)

    [doomed] = [key for key in "ab" if node_of(pool._streams[key].link) == far_node.node_id]
    saved, large = pool.snapshot(doomed), np.arange(2**20)
    survivor = near.put(far.put(large))
    cluster.remove_node(far_node)
    for use in [state.numpy, lambda: near.put(state), lambda: pool.step(doomed, {"input": audio[20]})]:
        with pytest.raises(errors.UnavailableError, match="lost"):
            use()
    np.testing.assert_array_equal(survivor.numpy(), large)
    pool.restore(doomed, saved)
    for frame, probability in zip(audio[20:], expected[20:], strict=True):
        assert pool.step_many({key: {"input": frame} for key in "ab"}) == dict.fromkeys("ab", probability)

    # What is left of a Ray that has gone neither starts another nor reaches into the next.
    idle = hilt.ray.Session(model)
    ray.shutdown()
    with pytest.raises(errors.UnavailableError, match="Ray was shut down"):
        survivor.numpy()
    near.close()
    assert not ray.is_initialized()
    ray.init(address=cluster.address)
    for use in [idle.stats, lambda: pool.step("a", {"input": audio[0]})]:
        with pytest.raises(errors.UnavailableError, match="Ray was shut down"):
            use()
    pool.close()
