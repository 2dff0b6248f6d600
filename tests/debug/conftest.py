import numpy as np
import pytest
import soundfile

import hilt
import vad
from assets import fetch


@pytest.fixture(params=["cpu", "wgpu"])
def device(request):
    return request.param


@pytest.fixture
def sess(device):
    """A session on the device, whose graph is the default one for the length of the test."""
    with hilt.Graph().as_default() as graph, hilt.Session(graph, device=device) as session:
        yield session


@pytest.fixture(scope="session")
def speech():
    """Silero's feeds in the middle of a sentence."""
    frames = vad.frames(soundfile.read(fetch("speech"), dtype="float32")[0], 16000)
    initial = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    with hilt.Session(hilt.load(fetch("silero_vad"))) as sess:
        call = sess.stream("output", state={"state": "stateN"}, initial=initial)
        assert call.scan({"input": frames[:360]})[-1] > 0.9
        return {**initial, "input": frames[360], "state": call.state["state"].numpy()}
