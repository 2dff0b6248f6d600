"""Live handles under hypothesis: round trips, and a state machine against a dictionary."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import hilt
from hilt.errors import InvalidArgumentError

CPUS = [f"/job:localhost/replica:0/task:0/device:CPU:{i}" for i in (0, 1)]
DTYPES = ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64"]
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
VALUES = hnp.arrays(np.int64, SHAPES, elements=st.integers(-100, 100))
PICKS = st.integers(0, 63)


@settings(derandomize=True, deadline=None)
@given(
    value=hnp.arrays(st.sampled_from(DTYPES), SHAPES),
    name=st.from_regex(r"[a-z][a-z0-9_;.]{0,8}", fullmatch=True),
    device=st.sampled_from(CPUS),
)
def test_a_live_handle_works_after_every_round_trip(value, name, device):
    dtype = getattr(hilt, value.dtype.name)
    with hilt.Graph().as_default() as graph, hilt.Session(graph, device=device) as sess:
        x = hilt.placeholder(dtype)
        handle = sess.run(hilt.get_session_handle(x, name=name), {x: value})
        resource, text = handle.resource_handle, handle.handle.encode().decode()
        holder, tensor = hilt.get_session_tensor(text, dtype)
        results = [
            sess.run(tensor, {holder: text}),
            sess.run(x, {x: hilt.ResourceHandle.from_bytes(resource.to_bytes())}),
            sess.run(x, {x: pickle.loads(pickle.dumps(resource))}),
            sess.run(x, {x: np.frombuffer(handle.to_numpy_array().tobytes(), hilt.np_resource)}),
        ]
        assert text.rsplit(";", 2)[::2] == [name, device]
        for result in results:
            assert (result.dtype, result.shape) == (value.dtype, value.shape)
            assert result.tobytes() == value.tobytes()


@dataclass
class Entry:
    """What the model knows of a stored tensor; it holds nothing that keeps the tensor alive."""

    value: np.ndarray
    device: str
    resource: object


holding = precondition(lambda machine: machine.references)


class Handles(RuleBasedStateMachine):
    """A tensor is stored until it is deleted or its last reference is dropped."""

    def __init__(self):
        super().__init__()
        self.graph = hilt.Graph()
        with self.graph.as_default():
            self.x = hilt.placeholder(hilt.int64)
            self.successor = self.x + 1
            self.stored = hilt.get_session_handle(self.successor)
        self.sess = hilt.Session(self.graph)
        self.model = {}  # Handle text to Entry, for what is stored.
        self.gone = {}  # The same, for what was.
        self.references = []  # Pairs of handle text and TensorHandle.

    def add(self, handle, value, device):
        text = handle.handle.encode().decode()
        assert text not in self.model.keys() | self.gone.keys()
        self.model[text] = Entry(np.asarray(value), device, handle.resource_handle)
        self.references.append((text, handle))

    def pick(self, index):
        return self.references[index % len(self.references)]

    def forget(self, text):
        if text in self.model:
            self.gone[text] = self.model.pop(text)

    @rule(value=VALUES, device=st.sampled_from(CPUS))
    def put(self, value, device):
        self.add(self.sess.put(value, device=device), value, device)

    @rule(value=VALUES, by_op=st.booleans())
    def keep(self, value, by_op):
        fetch = self.stored if by_op else hilt.keep(self.successor)
        self.add(self.sess.run(fetch, {self.x: value}), value + 1, CPUS[0])

    @holding
    @rule(index=PICKS, as_array=st.booleans())
    def feed(self, index, as_array):
        text, handle = self.pick(index)
        if text in self.model:
            feeds = {self.x: handle.to_numpy_array() if as_array else handle}
            self.add(self.sess.run(hilt.keep(self.successor), feeds), self.model[text].value + 1, CPUS[0])
        else:
            with pytest.raises(InvalidArgumentError, match="deleted"):
                self.sess.run(self.successor, {self.x: handle})

    @holding
    @rule(index=PICKS, device=st.sampled_from(CPUS))
    def read(self, index, device):
        text, _ = self.pick(index)
        if text in self.model:
            with self.graph.as_default():
                holder, tensor = hilt.get_session_tensor(self.sess.put(np.int64(0), device), hilt.int64)
            np.testing.assert_array_equal(self.sess.run(tensor, {holder: text}), self.model[text].value)

    @holding
    @rule(index=PICKS)
    def move(self, index):
        text, handle = self.pick(index)
        if entry := self.model.get(text):
            other = CPUS[1 - CPUS.index(entry.device)]
            self.add(handle.to(other), entry.value, other)

    @holding
    @rule(index=PICKS)
    def duplicate(self, index):
        text, handle = self.pick(index)
        self.references.append((text, copy.copy(handle)))

    @holding
    @rule(index=PICKS)
    def drop(self, index):
        text = self.references.pop(index % len(self.references))[0]
        if all(text != other for other, _ in self.references):
            self.forget(text)

    @holding
    @rule(index=PICKS, by_op=st.booleans())
    def delete(self, index, by_op):
        text, handle = self.pick(index)
        if by_op and text in self.model:
            with self.graph.as_default():
                holder, deleter = hilt.delete_session_tensor(text)
            self.sess.run(deleter, {holder: text})
        else:
            handle.delete()
        self.forget(text)

    @precondition(lambda machine: machine.gone)
    @rule(index=PICKS)
    def feed_what_is_gone(self, index):
        entry = list(self.gone.values())[index % len(self.gone)]
        with pytest.raises(InvalidArgumentError, match="deleted"):
            self.sess.run(self.successor, {self.x: entry.resource})

    @invariant()
    def agrees_with_the_model(self):
        listed = {record.handle: (record.device, record.shape) for record in self.sess.live_handles()}
        assert listed == {text: (entry.device, entry.value.shape) for text, entry in self.model.items()}
        stats = self.sess.stats()
        assert stats.live_handles == len(self.model)
        assert stats.live_handle_bytes == sum(entry.value.nbytes for entry in self.model.values())
        for text, handle in self.references:
            if text in self.model:
                assert handle.numpy().tolist() == self.model[text].value.tolist()

    def teardown(self):
        with self.sess:
            self.references.clear()
            assert (self.sess.stats().live_handles, self.sess.stats().live_handle_bytes) == (0, 0)


TestHandles = Handles.TestCase
TestHandles.settings = settings(derandomize=True, deadline=None, max_examples=60, stateful_step_count=40)
