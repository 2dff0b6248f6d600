import os
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias, final, type_check_only

import numpy as np
from typing_extensions import disjoint_base

from hilt._graph.dtypes import DType
from hilt._graph.tensor import Tensor
from hilt._runtime.handles import ResourceHandle

_Array: TypeAlias = np.ndarray[Any, Any]
_Position: TypeAlias = tuple[int, int]
_Feeds: TypeAlias = Mapping[Any, Any] | None
_Path: TypeAlias = str | os.PathLike[str]
# A dtype's number, and the sizes if the rank is known.
Declared: TypeAlias = tuple[int, Sequence[int] | None]
# A choice's number and one side of it, or `None` outside any branch.
Side: TypeAlias = tuple[int, bool] | None
# A node's name, control inputs, device, branch and line of source.
Site: TypeAlias = tuple[str, Sequence[Any], str | None, Side, str | None]

@final
class Op:
    def __new__(cls, op_type: str, attrs: dict[str, Any]) -> Self: ...
    @property
    def type(self) -> str: ...
    @property
    def is_stateful(self) -> bool: ...
    @property
    def is_loop(self) -> bool: ...
    @property
    def is_rule(self) -> bool: ...
    def gradient(
        self, codes: Sequence[int], wanted: Sequence[int], given: Sequence[int]
    ) -> tuple[Op, list[int]]: ...
    def run(self, args: Sequence[Tensor]) -> list[Tensor]: ...

@type_check_only
class Journal: ...

@final
class Function:
    def __new__(
        cls,
        graph: GraphBase,
        params: Sequence[Tensor],
        results: Sequence[Tensor],
        targets: Sequence[NodeBase],
        replays: bool,
    ) -> Self: ...
    @staticmethod
    def body_of(op: Op) -> Function | None: ...
    @staticmethod
    def condition_of(op: Op) -> Function | None: ...
    def nodes(self) -> list[list[int]]: ...
    def repeated(self, condition: Function | None) -> Op: ...
    def constant_bytes(self) -> int: ...
    def parts(self) -> tuple[GraphBase, list[_Position], list[_Position]]: ...
    def call(self, args: Sequence[Tensor], journal: Journal | None = None) -> list[Tensor]: ...
    def record(self, args: Sequence[Tensor]) -> tuple[list[Tensor], Journal]: ...
    def inline(
        self, graph: GraphBase, args: Sequence[Tensor], site: Site
    ) -> tuple[list[_Position], list[int]]: ...

@final
class Context:
    @staticmethod
    def current() -> Context: ...
    def check_open(self) -> None: ...
    def seed_unseeded(self, seed: int) -> None: ...
    def restart_random(self) -> None: ...

@disjoint_base
class EagerBase:
    _rows: Tensor | None
    def numpy(self) -> Any: ...
    @property
    def device(self) -> str: ...
    @property
    def _code(self) -> int: ...
    @property
    def _sizes(self) -> tuple[int, ...]: ...
    @property
    def _gpu(self) -> str | None: ...
    @property
    def _resource(self) -> int | None: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> _Array: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class PartialRun:
    """A run that is fed and fetched in parts, from `Session.partial_run_setup`.

    Dropping it frees the tensors that it holds.
    """

    def __new__(cls, session: Session, fetches: Any, feeds: Sequence[Any]) -> Self: ...
    @property
    def session(self) -> Session: ...
    def run(self, fetches: Any, feed_dict: _Feeds, timeout: float | None) -> Any: ...

@final
class Stepper:
    def __new__(cls, session: Session, fetches: Any, feed_dict: _Feeds, private: bool) -> Self: ...
    def ends(self) -> tuple[list[_Position], list[int], list[_Position]]: ...
    def nodes(self) -> list[int]: ...
    def computed(self) -> list[_Position]: ...
    def found(self) -> list[tuple[_Position, str]]: ...
    def dirty_variables(self) -> list[str]: ...
    def operands(self, node: NodeBase) -> list[_Position]: ...
    def peek(self, tensor: Any, unrounded: bool) -> TensorHandle | None: ...
    def step(self) -> int | None: ...
    def advance(self, tensor: Any) -> TensorHandle: ...
    def fetch(self, target: Any) -> Any: ...
    def try_with(
        self, node: NodeBase, changed: Mapping[Any, Any], unrounded: bool, timeout: float | None
    ) -> list[TensorHandle]: ...
    def run_plainly(self, tensors: Sequence[Tensor]) -> list[TensorHandle]: ...
    def replace(self, values: Mapping[Any, Any]) -> None: ...
    def set_overrides(self, values: Mapping[Any, Any]) -> None: ...
    def remove_override(self, tensor: Any) -> None: ...
    def restore_variables(self) -> None: ...
    def finalize(self) -> Any: ...
    def profile(self) -> tuple[list[tuple[list[tuple[str, str]], str]], list[tuple[int, float, int]]]: ...
    def close(self, cancelled: bool) -> None: ...

@disjoint_base
class GraphBase:
    def __new__(cls, other: GraphBase | None = None) -> Self: ...
    def _add_op(
        self, op: Op, inputs: Sequence[Tensor], declared: Sequence[Declared] | None, site: Site
    ) -> int: ...
    def _add_choice(self, predicate: Tensor, within: Side) -> int: ...
    def _add_if(
        self,
        choice: int,
        then: Sequence[Tensor],
        otherwise: Sequence[Tensor],
        declared: Sequence[Declared] | None,
        site: Site,
    ) -> int: ...
    def _branch_around(self, choice: int) -> Side: ...
    def _missing_for(self, tensors: Sequence[Tensor]) -> list[str]: ...
    def _predicate(self, choice: int) -> _Position: ...
    def _node_count(self) -> int: ...
    def _find_tensor(self, name: str) -> _Position: ...
    def _hint_at(self, name: str, hint: str) -> None: ...
    def _find_node(self, name: str) -> int | None: ...
    def unsupported_ops(self) -> list[str]:
        """Returns a description of each kind of op in the graph that Hilt cannot run.

        Only a run that needs one of them fails.
        """

@disjoint_base
class NodeBase:
    def __new__(cls, graph: GraphBase, node: int) -> Self: ...
    @property
    def name(self) -> str:
        """The op's name, unique in its graph."""
    @property
    def type(self) -> str:
        """What kind of op it is, such as `"MatMul"`."""
    @property
    def device(self) -> str:
        """The device that it was placed on, or `""` if it runs on the session's own."""
    @property
    def _branch(self) -> Side: ...
    @property
    def _origin(self) -> list[int]: ...
    @property
    def _is_from_file(self) -> bool: ...
    def _attrs(self) -> dict[str, Any]: ...
    def _kind(self) -> Op: ...
    def _choice(self) -> tuple[int, list[list[_Position]]] | None: ...
    def _edges(self) -> tuple[list[_Position], list[int], int]: ...

@disjoint_base
class TensorBase:
    def __new__(cls, node: NodeBase, index: int) -> Self: ...
    @property
    def name(self) -> str:
        """The tensor's name, unique in its graph."""
    def _declared(self) -> tuple[int, list[int] | None]: ...
    def _narrow(self, sizes: Sequence[int]) -> None: ...
    def _text(self) -> bytes | None: ...
    def _consumers(self) -> list[int]: ...

@final
class TensorHandle:
    """A tensor that stays in its session. Feed it in place of a value, and nothing is copied.

    Get one by fetching `hilt.keep(tensor)`, or from `Session.put`. The tensor is freed when the last
    reference to its handle goes, on `delete()`, or when the session closes. `np.asarray` and `np.from_dlpack`
    give read-only views of it. A handle cannot be pickled.

    Example:
        ```python
        sess = hilt.Session(hilt.Graph())
        handle = sess.put(np.zeros((2, 3), np.float32))
        print(handle.dtype, handle.shape, handle.nbytes)  # hilt.float32 (2, 3) 24
        ```
    """

    def __add__(self, other: Any, /) -> Tensor: ...
    def __radd__(self, other: Any, /) -> Tensor: ...
    def __sub__(self, other: Any, /) -> Tensor: ...
    def __rsub__(self, other: Any, /) -> Tensor: ...
    def __mul__(self, other: Any, /) -> Tensor: ...
    def __rmul__(self, other: Any, /) -> Tensor: ...
    def __truediv__(self, other: Any, /) -> Tensor: ...
    def __rtruediv__(self, other: Any, /) -> Tensor: ...
    def __floordiv__(self, other: Any, /) -> Tensor: ...
    def __rfloordiv__(self, other: Any, /) -> Tensor: ...
    def __mod__(self, other: Any, /) -> Tensor: ...
    def __rmod__(self, other: Any, /) -> Tensor: ...
    def __matmul__(self, other: Any, /) -> Tensor: ...
    def __rmatmul__(self, other: Any, /) -> Tensor: ...
    def __pow__(self, other: Any, modulus: None = None, /) -> Tensor: ...
    def __rpow__(self, other: Any, modulus: None = None, /) -> Tensor: ...
    def __copy__(self) -> Self: ...
    def __deepcopy__(self, memo: Any) -> Self: ...
    @property
    def handle(self) -> str:
        """The handle as the string `op;id;device`.

        This string object keeps the tensor alive, but a copy of its text does not.
        """
    @property
    def resource_handle(self) -> ResourceHandle:
        """The `ResourceHandle` that names the tensor. It owns nothing."""
    @property
    def dtype(self) -> DType:
        """The type of the elements."""
    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
    @property
    def device(self) -> str:
        """The full name of the device that holds the tensor."""
    @property
    def nbytes(self) -> int:
        """The size of the tensor in bytes."""
    def to_numpy_array(self) -> _Array:
        """Returns `resource_handle` as an array of dtype `np_resource`."""
    def get_raw_handle(self) -> str:
        """Returns the handle string, and keeps the tensor until it is deleted."""
    def numpy(self) -> Any:
        """Returns a copy of the value, as a numpy array or, for rank 0, a scalar.

        Raises:
            InvalidArgumentError: The handle has been deleted.
            RuntimeError: Its session is closed.

        Example:
            ```python
            sess = hilt.Session(hilt.Graph())
            print(sess.put([1, 2]).numpy())  # [1 2]
            ```
        """
    def eval(self) -> Any:
        """The same as `numpy()`."""
    def delete(self) -> None:
        """Frees the tensor now, for every copy of this handle. A second call does nothing.

        Example:
            ```python
            sess = hilt.Session(hilt.Graph())
            handle = sess.put([1, 2])
            handle.delete()
            print(sess.stats().live_handles)  # 0
            ```
        """
    def to(self, device: str) -> TensorHandle:
        """Returns a new handle to the same value on another device. This handle stays valid.

        Args:
            device: The device's name, such as `"cpu"`, `"cuda:0"` or `"wgpu"`.

        Raises:
            InvalidArgumentError: The handle has been deleted, or the device's name is malformed.
            UnavailableError: This machine has no such device.

        Example:
            ```python
            sess = hilt.Session(hilt.Graph())
            print(sess.put([1, 2]).to("cpu:1").device.endswith("CPU:1"))  # True
            ```
        """
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> _Array: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class Keep:
    """A fetch that comes back as a `TensorHandle`. Make one with `hilt.keep`."""

@final
class NestedFetches:
    def __new__(cls, fetches: Any) -> Self: ...
    @property
    def leaves(self) -> list[tuple[Any, bool]]: ...
    def fill(self, results: Iterable[Any]) -> Any: ...

@final
class Snapshot:
    """A stream's state at one moment, from `Stream.snapshot`.

    It never changes. A pickled snapshot carries the state's values, so another process can restore it.
    """

    def __new__(cls, stored: bytes, /) -> Self: ...

@final
class Stream:
    """A model that is run step by step, whose state stays in the session between steps.

    Make one with `Session.stream`. A call that fails, times out or is interrupted leaves the state as it was.
    Calls on one stream from several threads take turns, and different streams run in parallel.
    """

    def step(self, feed_dict: _Feeds = None, *, timeout: float | None = None) -> Any:
        """Runs one step, and moves the stream on to its next state.

        Args:
            feed_dict: The inputs of this step, as for `Session.run`. The stream itself feeds its state.
            timeout: The longest that the step may take, in seconds.

        Returns:
            The stream's fetches, as `Session.run` returns them.

        Raises:
            InvalidArgumentError: A feed is missing or wrong, or is one that the stream itself feeds.
            DeadlineExceededError: The step took longer than `timeout`.
            RuntimeError: The session is closed.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                total, x = hilt.placeholder(hilt.int32, []), hilt.placeholder(hilt.int32, [])
                new_total = total + x

            stream = hilt.Session(graph).stream(new_total, {total: new_total}, {total: 0})
            print(*(stream.step({x: value}) for value in [1, 2, 3]))  # 1 3 6
            ```
        """
    def step_async(self, feed_dict: _Feeds = None) -> Coroutine[Any, Any, Any]:
        """Runs one step for asyncio, and leaves the event loop free meanwhile.

        Steps that wait at the same time are computed as one batch. If the task is cancelled, the work stops
        and the stream stays as it was. For a time limit, use `asyncio.timeout`.

        Args:
            feed_dict: The inputs of this step. Do not change its arrays until the step has returned.

        Returns:
            A coroutine that returns and raises what `step` does.

        Example:
            ```python
            import asyncio

            with hilt.Graph().as_default() as graph:
                total, x = hilt.placeholder(hilt.int32, []), hilt.placeholder(hilt.int32, [])
                new_total = total + x

            stream = hilt.Session(graph).stream(new_total, {total: new_total}, {total: 10})
            print(asyncio.run(stream.step_async({x: 1})))  # 11
            ```
        """
    def scan(self, feed_dict: Mapping[Any, Any], *, timeout: float | None = None) -> Any:
        """Runs one step for each entry along the first axis of the feeds, in a single call.

        Args:
            feed_dict: The inputs of all the steps, each stacked along a new first axis.
            timeout: The longest that all the steps together may take, in seconds.

        Returns:
            The stream's fetches, each stacked along a new first axis.

        Raises:
            InvalidArgumentError: The feeds differ in length, or a step cannot take its entries.
            DeadlineExceededError: The steps took longer than `timeout`.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                total, x = hilt.placeholder(hilt.int32, []), hilt.placeholder(hilt.int32, [])
                new_total = total + x

            stream = hilt.Session(graph).stream(new_total, {total: new_total}, {total: 0})
            print(stream.scan({x: [1, 2, 3]}))  # [1 3 6]
            ```
        """
    def _begin(self, feed_dict: _Feeds, waker: Callable[[], object] | None) -> Ticket | None: ...
    @property
    def state(self) -> dict[str, TensorHandle]:
        """A dict from the name of each state's input to a new handle for its present value."""
    def reset(self) -> None:
        """Returns the stream to its initial state."""
    def snapshot(self) -> Snapshot:
        """Saves the present state, without copying it.

        Returns:
            A snapshot that `restore` takes. It can be pickled, and then carries the state's values.

        Raises:
            RuntimeError: The session is closed.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                count = hilt.placeholder(hilt.int32, [])
                next_count = count + 1

            stream = hilt.Session(graph).stream(next_count, {count: next_count}, {count: 0})
            saved = stream.snapshot()
            print(stream.step(), stream.step())  # 1 2
            stream.restore(saved)
            print(stream.step())  # 1
            ```
        """
    def restore(self, snapshot: Snapshot) -> None:
        """Gives the stream the state in a snapshot.

        Args:
            snapshot: A snapshot of a stream whose states have the same names, from any session or device.

        Raises:
            InvalidArgumentError: The snapshot's states differ from this stream's in their names, or do not
                fit their dtypes or shapes.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                count = hilt.placeholder(hilt.int32, [])
                next_count = count + 1

            sess = hilt.Session(graph)
            old, new = (sess.stream(next_count, {count: next_count}, {count: start}) for start in [10, 0])
            new.restore(old.snapshot())
            print(new.step())  # 11
            ```
        """
    def fork(self) -> Stream:
        """Returns an independent stream that starts from the present state, without copying it.

        Raises:
            RuntimeError: The session is closed.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                total, x = hilt.placeholder(hilt.int32, []), hilt.placeholder(hilt.int32, [])
                new_total = total + x

            stream = hilt.Session(graph).stream(new_total, {total: new_total}, {total: 10})
            branch = stream.fork()
            print(stream.step({x: 1}), branch.step({x: -1}))  # 11 9
            ```
        """

@final
class StopFlag:
    def __new__(cls) -> Self: ...
    @property
    def is_set(self) -> bool: ...
    def set(self, is_set: bool) -> None: ...

@final
class Ticket:
    @property
    def kind(self) -> int: ...
    @property
    def conduct(self) -> tuple[bool, bool, bool]: ...
    @property
    def full_size(self) -> int: ...
    def has_ended(self) -> bool: ...
    def result(self) -> Any: ...
    def abandon(self) -> None: ...
    def release(self) -> None: ...

@disjoint_base
class Session:
    def __new__(cls, graph: GraphBase, device: str, threads: int | None) -> Self: ...
    def run(self, fetches: Any, feed_dict: _Feeds = None, *, timeout: float | None = None) -> Any:
        """Computes `fetches` from the values in `feed_dict`, and returns the results.

        Only the ops that the fetches need are run. The first run with a new set of fetches and feeds compiles
        a plan, which later runs reuse.

        Args:
            fetches: What to compute. A fetch is a tensor, a variable, an op, the name of a tensor or an op,
                or `hilt.keep(tensor)`. Fetches may be nested in lists, tuples and dicts.
            feed_dict: Maps tensors, or their names, to the values that they have in this run. A value is a
                Python value, a numpy array, a handle, an eager tensor or a DLPack producer. An array may be
                read in place, so do not change it during the run.
            timeout: The longest that the run may take, in seconds. By default there is no limit.

        Returns:
            The results, nested as `fetches` is. A tensor gives a numpy array, or a numpy scalar if its rank
                is 0. A kept tensor gives a `TensorHandle`, and an op gives `None`.

        Raises:
            InvalidArgumentError: A name is unknown, a feed is missing or has the wrong dtype or shape, or an
                op cannot take its operands.
            FailedPreconditionError: A variable is read before it has been initialised.
            DeadlineExceededError: The run took longer than `timeout`.
            RuntimeError: The session is closed.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                x = hilt.placeholder(hilt.float32, [None], name="x")
                total = hilt.reduce_sum(x)

            sess = hilt.Session(graph)
            print(sess.run(total, {x: [1, 2, 3]}))  # 6.0
            print(sess.run({"sum": total}, {"x:0": [4, 5]})["sum"])  # 9.0
            ```
        """
    def step_many(self, steps: Mapping[Stream, _Feeds], timeout: float | None = None) -> dict[Stream, Any]:
        """Runs one step of each of several streams, as one batch.

        Streams with the same fetches and state share their work, so the model's weights are read once for all
        of them. The graph needs no batch axis. If the call fails, every stream keeps the state that it had.

        Args:
            steps: Maps each stream of this session to the feeds for its step.
            timeout: The longest that the whole call may take, in seconds.

        Returns:
            A dict from each stream to the results of its step, in the order of `steps`.

        Raises:
            InvalidArgumentError: A stream belongs to another session, or its feeds are wrong. The error's
                `stream` attribute is the stream at fault.
            DeadlineExceededError: The call took longer than `timeout`.
            RuntimeError: The session is closed.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                total, x = hilt.placeholder(hilt.int32, []), hilt.placeholder(hilt.int32, [])
                new_total = total + x

            sess = hilt.Session(graph)
            a, b = (sess.stream(new_total, {total: new_total}, {total: start}) for start in [0, 100])
            results = sess.step_many({a: {x: 1}, b: {x: 2}})
            print(results[a], results[b])  # 1 102
            ```
        """
    def _begin(self, fetches: Any, feed_dict: _Feeds) -> Ticket: ...
    def _run_v1(
        self, fetches: Any, feed_dict: _Feeds = None, options: Any = None, run_metadata: None = None
    ) -> Any: ...
    def make_callable(self, fetches: Any, feed_list: Sequence[Any] | None = None) -> Callable[..., Any]:
        """Returns a function that computes `fetches` from its arguments.

        Calling it is like calling `run`, but quicker, because the fetches and feeds are looked up only once.

        Args:
            fetches: What to compute, as for `run`.
            feed_list: The tensors, or their names, that the function's positional arguments are fed to.

        Returns:
            A function that returns and raises what `run` does. It raises `TypeError` if it is given the wrong
                number of arguments.

        Raises:
            InvalidArgumentError: A fetch or a feed is not in the graph.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                x = hilt.placeholder(hilt.float32, [])
                y = x * x

            square = hilt.Session(graph).make_callable(y, [x])
            print(square(3.0))  # 9.0
            ```
        """
    def put(self, value: Any, device: str | None = None) -> TensorHandle:
        """Stores a value in the session, so that many runs can be fed it without a copy.

        Args:
            value: A Python value, an array, an eager tensor, or a handle of another session in this process.
                Such a handle is not copied if it stays on its device, as the two then share one tensor.
            device: The device to store it on, which by default is the session's own.

        Returns:
            A handle that can be fed for any tensor of the same dtype and shape.

        Raises:
            InvalidArgumentError: The value cannot be made into a tensor, or the device's name is malformed.
            RuntimeError: The session is closed.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                x = hilt.placeholder(hilt.float32, [3])

            sess = hilt.Session(graph)
            ones = sess.put(np.ones(3, np.float32))
            print(sess.run(x * 2, {x: ones}))  # [2. 2. 2.]
            ```
        """
    def stream(self, fetches: Any, state: _Feeds = None, initial: _Feeds = None) -> Stream:
        """Returns a stream, which runs a model step by step and carries its state from each step to the next.

        Args:
            fetches: What each step returns, as for `run`.
            state: Maps each input that is state to the output that gives its next value. Both are tensors or
                their names.
            initial: Maps inputs to their first values. Every state needs one. An input here that is not state
                is fed the same value at every step.

        Returns:
            A new stream at its initial state.

        Raises:
            InvalidArgumentError: A name is unknown, a state has no initial value, or a state's input and
                output differ in dtype.
            RuntimeError: The session is closed.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                total, x = hilt.placeholder(hilt.int32, []), hilt.placeholder(hilt.int32, [])
                new_total = total + x

            stream = hilt.Session(graph).stream(new_total, state={total: new_total}, initial={total: 0})
            print(stream.step({x: 1}), stream.step({x: 2}))  # 1 3
            ```
        """
    def trim(self) -> None:
        """Gives the memory that is cached for later runs back to the system. Handles stay valid."""
    def close(self) -> None:
        """Cancels any runs, and frees every handle, variable and queue. A second call does nothing."""
    def _run_alone(self) -> None: ...
    def _place_softly(self) -> None: ...
    def _context(self) -> Context: ...
    def _explain(
        self, fetches: Any, feed_dict: Any
    ) -> tuple[
        list[tuple[str, int]],
        list[tuple[str, list[str], str, list[str], tuple[str, str, int, int]]],
        list[tuple[str, str, str]],
    ]: ...
    def _stats(self) -> list[int]: ...
    def _live_handles(self) -> list[tuple[str, str, int, list[int], str, int]]: ...
    def _devices(self) -> list[str]: ...

@final
class Imported:
    def node(self, name: str) -> int | None: ...
    def graph_def_size(self) -> int: ...
    def graph_def(self, start: int, end: int) -> _Array: ...
    def variables(self) -> list[tuple[_Position, int, Declared, tuple[str, str] | None]]: ...
    def tables(self) -> list[tuple[_Position, list[tuple[str, int]]]]: ...
    def startup(self) -> list[int]: ...
    def signatures(self) -> dict[str, tuple[dict[str, str], dict[str, str]]]: ...
    def collections(self) -> dict[str, list[Any]]: ...

def run_if_quick(tickets: Sequence[Ticket]) -> bool: ...
def run_tickets(tickets: Sequence[Ticket], report: Callable[[], object]) -> None: ...
def watch_runs(watcher: Callable[[], object] | None) -> None: ...
def read_dlpack(value: object) -> _Array: ...
def load_model(
    source: _Path | bytes, weights: str | None
) -> tuple[GraphBase, list[list[_Position]], int, Any, Imported | None]: ...
def import_graph(
    graph: GraphBase,
    source: _Path | bytes,
    tags: list[str] | None,
    site: Site,
    input_map: list[tuple[str, Tensor]],
    is_meta: bool,
) -> tuple[Imported, _Path | None]: ...
def check_graph_def(bytes: bytes) -> None: ...
def read_checkpoint(prefix: _Path, keys: list[tuple[str, str]]) -> list[tuple[Op, Declared]]: ...
def write_checkpoint(
    prefix: _Path, keys: list[tuple[str, str]], tensors: Sequence[Tensor], meta: bytes | None
) -> None: ...

@final
class Checkpoint:
    def __new__(cls, prefix: _Path) -> Checkpoint: ...
    def list(self) -> Sequence[tuple[str, int, Sequence[int]]]: ...
    def read(self, name: str) -> Any: ...

def listed_checkpoints(folder: _Path) -> list[str]: ...
def latest_checkpoint(folder: _Path) -> str | None: ...
def set_scope(context: Context | None, device: str | None, observed: bool) -> None: ...
def build_graphs_by_default(enabled: bool) -> None: ...
def to_eager(value: Any, code: int | None) -> Tensor: ...
def write_tensors(
    path: _Path, names: list[str], tensors: Sequence[Tensor | TensorHandle], notes: dict[str, str]
) -> None: ...
def read_arrays(path: _Path) -> tuple[list[str], list[_Array], dict[str, str]]: ...
def replace_file(path: _Path, contents: bytes) -> None: ...
def read_tensors(path: _Path, names: list[str]) -> tuple[list[Tensor], list[str]]: ...
def leaves(nest: Any) -> list[Any]: ...
def rebuild(nest: Any, values: Iterable[Any]) -> Any: ...
def keep(fetch: Any) -> Keep:
    """Marks a fetch so that its value stays in the session, and the run returns a handle to it.

    It adds no op, so it also works on a finalized graph.

    Args:
        fetch: A tensor, its name, or several of them nested in lists, tuples and dicts.

    Returns:
        A fetch for `Session.run`, `Session.make_callable` or `Session.stream`.

    Example:
        ```python
        with hilt.Graph().as_default() as graph:
            x = hilt.placeholder(hilt.float32, [2])
            y = x + 1

        sess = hilt.Session(graph)
        handle = sess.run(hilt.keep(y), {x: [1, 2]})
        print(sess.run(y, {x: handle}))  # [3. 4.]
        ```
    """

def list_devices() -> list[str]: ...
def cores() -> int: ...
def describe_devices() -> list[tuple[str, str]]: ...
def device_name(name: str) -> str: ...
def handle_device(text: str) -> str: ...
def encode_resource(fields: tuple[Any, ...]) -> bytes: ...
def decode_resource(bytes: bytes) -> tuple[Any, ...]: ...
def set_package_roots(roots: list[str]) -> None: ...
def begin_exit() -> None: ...
def finish_gpu_work() -> None: ...
def gpu_kernels() -> list[str]: ...
def compile_cuda(kernels: str, architecture: int) -> bytes: ...
