"""Graphs, their nodes, and the scopes in which nodes are added."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import re
import threading
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

from hilt import _native
from hilt._graph import defaults, members, views
from hilt._graph.description import DeclaredShape, Description
from hilt._graph.files import ImportedFile
from hilt._graph.tensor import GraphTensor, Tensor
from hilt.errors import InvalidArgumentError, _invalid, _unsupported

if TYPE_CHECKING:
    from hilt._models.loading import Signature
    from hilt._protos.schema import GraphDef, NodeDef
    from hilt._runtime.session import Session

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NAMES_SHOWN = 6


class _Scope(threading.local):
    """What each new node of one thread inherits."""

    prefix = container = ""
    device: str | None = None
    controls: tuple[Any, ...] = ()
    branch: _native.Side = None
    # In a function, each effect waits for the one before it.
    last_effect: Operation | None = None

    @contextlib.contextmanager
    def setting(self, field: str, value: Any) -> Iterator[Any]:
        before = getattr(self, field)
        setattr(self, field, value)
        try:
            yield value
        finally:
            setattr(self, field, before)


def _calling_line() -> str | None:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{ascii(frame.f_code.co_filename)[1:-1]}:{frame.f_lineno}" if frame else None


def _checked(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name must be a string, not {name!r}")
    return name


def _listed(names: Collection[str]) -> str:
    shown = [*map(repr, itertools.islice(names, _NAMES_SHOWN))]
    return f"[{', '.join(shown + [f'and {len(names) - len(shown)} more'] * (len(names) > len(shown)))}]"


class Graph(_native.GraphBase):
    """A set of named ops and the tensors that flow between them, which a `Session` runs.

    Get one from `hilt.load`, or make an empty one and call ops inside its `as_default()` block. A graph only
    grows, and any number of sessions may run it.

    Attributes:
        inputs: The tensors that a loaded model must be fed, by name.
        outputs: A loaded model's results, by name.
        signatures: A loaded SavedModel's signatures, by name.
        seed: The seed of its random ops, which `hilt.random.set_seed` sets.

    Example:
        ```python
        with hilt.Graph().as_default() as graph:
            x = hilt.placeholder(hilt.float32, [None], name="x")
            y = hilt.tanh(x, name="y")

        print([op.name for op in graph.get_operations()])  # ['x', 'y']
        ```
    """

    inputs: dict[str, Tensor] = views.named("inputs", "The tensors that its model must be fed, by name.")
    outputs: dict[str, Tensor] = views.named("outputs", "Its model's results, by name.")
    signatures: dict[str, Signature] = views.named("signatures", "A SavedModel's signatures, by name.")

    # Whether it is a traced function's or a loop's, and whether it is, or is within, a function's.
    _is_body = _in_function = False
    # The ONNX model that it was loaded from.
    _source: str | bytes | None = None
    _description: Description | None = None
    # A hash of the model that it was loaded from, with all its weights.
    _fingerprint: int | None = None

    if TYPE_CHECKING:
        # mypy's errors name the class that declares a member, which must not be the native base.
        def unsupported_ops(self) -> list[str]: ...

    def __new__(cls) -> Self:
        return super().__new__(cls)

    @staticmethod
    def _around(native: _native.GraphBase) -> Graph:
        graph = _native.GraphBase.__new__(Graph, native)
        Graph.__init__(graph)
        return graph

    def __init__(self) -> None:
        self.seed: int | None = None
        self._live = members.Live()
        self._named: dict[str, dict[str, Any]] = {}
        self._scope = _Scope()
        self._scope_names: dict[str, int] = {}
        self._finalized = False
        self._collections: dict[str, list[Any]] = {}
        # The records of the variables that `get_variable` finds by name.
        self._variable_store: dict[str, Any] = {}
        # What exports have found out about each variable's handle, and how many nodes there were then.
        self._handle_uses: dict[int, tuple[int, Any]] = {}
        self._files: list[ImportedFile] = []
        self._draws = itertools.count()
        self._captured: dict[Hashable, tuple[Any, tuple[int, int]]] = {}
        # For a tensor in a branch, the result that its choice has been given for it.
        self._escapes: dict[tuple[int, int], tuple[int, int]] = {}

    @property
    def metadata(self) -> dict[str, str]:
        """The keys and values that its ONNX file carries, such as an alphabet or a sample rate."""
        return dict(self._description.metadata) if self._description else {}

    @property
    def declared_shapes(self) -> dict[str, DeclaredShape]:
        """The shapes that its ONNX file declares for its inputs and outputs, by name.

        A size is a number, a name such as `"batch"`, or `None`; a shape without a rank is `None`. Files are
        sometimes wrong about their outputs, so a tensor's own `shape` has only what Hilt has inferred.
        """
        model = self._description
        return (
            {end.name: end.shape for end in (*model.inputs, *model.overridable, *model.outputs)}
            if model
            else {}
        )

    def as_default(self) -> AbstractContextManager[Graph]:
        """Returns a context manager in which this thread's ops are added to this graph, rather than run.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                two = hilt.constant(1) + 1

            print(hilt.Session(graph).run(two))  # 2
            ```
        """
        return defaults.building(self)

    def name_scope(self, name: str | None) -> AbstractContextManager[str]:
        """Returns a context that puts `name/` before new ops' names. One that ends in `/` is used whole."""
        if name and not _checked(name).endswith("/"):
            wanted = name = self._scope.prefix + name
            # A variable that is named after the scope would share the state of a file's with that name.
            while name in self._scope_names or self._is_imported(name):
                self._scope_names[wanted] = self._scope_names.get(wanted, 0) + 1
                name = f"{wanted}_{self._scope_names[wanted]}"
            self._scope_names[name] = 0
            name += "/"
        return self._scope.setting("prefix", name or "")

    def device(self, device_name: str | None) -> AbstractContextManager[Any]:
        """Returns a context whose new ops run on that device; with `None`, on their session's own."""
        return self._scope.setting("device", _native.device_name(device_name) if device_name else None)

    def colocate_with(self, op: Any, ignore_existing: bool = False) -> AbstractContextManager[Any]:
        """Returns a context whose new ops run on the device of an op, a tensor or a variable."""
        return self.device(None if op is None else op.device)

    def control_dependencies(self, control_inputs: Iterable[Any] | None) -> AbstractContextManager[Any]:
        """Returns a context whose new ops run only after `control_inputs`. `None` clears the outer ones."""
        controls = (
            () if control_inputs is None else (*self._scope.controls, *self._local_controls(control_inputs))
        )
        return self._scope.setting("controls", controls)

    def finalize(self) -> None:
        """Makes adding an op an error from now on."""
        self._finalized = True

    @property
    def finalized(self) -> bool:
        """Whether `finalize` has been called."""
        return self._finalized

    def as_graph_def(self, *, add_shapes: bool = False) -> GraphDef:
        """Returns it in TensorFlow's ops. With `add_shapes`, those added in Python have `_output_shapes`.

        Gradients, and the ops that need them, become nodes that fail when they are run. Any other op that
        TensorFlow lacks raises `UnimplementedError`.
        """
        from hilt._export.graphs import Export  # Few programs need all that.

        return Export(self).write_all(add_shapes)

    def get_operations(self) -> list[Operation]:
        """Returns every op, each after its inputs."""
        return [self._operation(node) for node in range(self._node_count())]

    def get_operation_by_name(self, name: str) -> Operation:
        """Returns the op with this name.

        Args:
            name: The op's name, such as `"x"`.

        Raises:
            KeyError: The graph has no such op.
        """
        node = self._find_node(name)
        if node is None:
            raise KeyError(f"the graph has no op named {name!r}")
        return self._operation(node)

    def get_tensor_by_name(self, name: str) -> Tensor:
        """Returns the tensor with this name.

        Args:
            name: Its name in an ONNX file, or its op's name and the number of the output, such as `"x:0"`.

        Raises:
            KeyError: The graph has no such tensor. The message suggests the nearest names.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                hilt.placeholder(hilt.float32, [None, 3], name="x")

            print(graph.get_tensor_by_name("x:0").shape)  # (None, 3)
            ```
        """
        try:
            return self._tensor(self._find_tensor(name))
        except InvalidArgumentError as error:
            raise KeyError(error.message) from None

    def get_collection(self, name: str, scope: str | None = None) -> list[Any]:
        """Returns the members of a collection, or those whose names start with the pattern `scope`."""
        if name == "trainable_variables":
            found = [variable for variable in self._variables if variable.trainable]
        else:
            found = [members.restore(self, held) for held in self._collections.get(name, [])]
        return [item for item in found if scope is None or re.match(scope, getattr(item, "name", "\0"))]

    def get_collection_ref(self, name: str) -> list[Any]:
        """Returns the list that a collection is, for changing it."""
        return views.of_list(self, self._collection(name))

    def add_to_collection(self, name: str, value: Any) -> None:
        """Adds `value` to a collection."""
        views.append(self, self._collection(name), value)

    def __repr__(self) -> str:
        count = self._node_count()
        ends = "".join(f", {kind}={_listed(names)}" for kind, names in sorted(self._named.items()) if names)
        return f"<hilt.Graph of {count} op{'s' * (count != 1)}{ends}>"

    def _is_imported(self, name: str) -> bool:
        node = self._find_node(name) if self._files else None
        return node is not None and self._operation(node)._is_from_file

    def _collection(self, name: str) -> list[Any]:
        if name == "trainable_variables":
            raise _unsupported("changing which variables are trainable")
        return self._collections.setdefault(name, [])

    @property
    def _variables(self) -> tuple[Any, ...]:
        return tuple(self.get_collection("variables"))

    @property
    def _captures(self) -> dict[Hashable, tuple[Any, GraphTensor]]:
        """What it has taken from outside, each with the tensor that stands for it here."""
        return {key: (source, self._tensor(position)) for key, (source, position) in self._captured.items()}

    def _operation(self, node: int) -> Operation:
        return self._live.find(node) or self._live.add(node, Operation(self, node))

    def _tensor(self, position: tuple[int, int]) -> GraphTensor:
        tensor: GraphTensor | None = self._live.find(position)
        if tensor is None:
            return self._live.add(position, GraphTensor(self._operation(position[0]), position[1]))
        return tensor

    def _local_controls(self, controls: Iterable[Any]) -> list[Any]:
        """The controls that new nodes must wait for. What ran eagerly is over already."""
        return [item for item in controls if item is not None and not isinstance(item, _native.EagerBase)]

    def _site(self, name: str, is_effect: bool = False) -> _native.Site:
        """Where a node called `name` would be added now."""
        if self._finalized:
            raise RuntimeError("the graph is finalized, so no op can be added")
        scope = self._scope
        full_name = name[:-1] if _checked(name).endswith("/") else scope.prefix + name
        earlier = [scope.last_effect] if is_effect and scope.last_effect else []
        return full_name, [*scope.controls, *earlier], scope.device, scope.branch, _calling_line()

    def _added(self, node: int, is_effect: bool = False) -> Operation:
        """Returns a node that has just been added, once the order of effects and the tapes have seen it."""
        operation = self._operation(node)
        if is_effect and self._in_function:
            self._scope.last_effect = operation
        for tape in defaults.state.tapes:
            tape._saw_node(operation)
        return operation

    @contextlib.contextmanager
    def _only_within(self, branch: _native.Side = None) -> Iterator[None]:
        """Adds nodes to `branch`, whichever branch and control inputs apply now."""
        with self.as_default(), self._scope.setting("branch", branch), self.control_dependencies(None):
            yield

    def _capture(self, source: Any) -> Tensor:
        """Returns the tensor that stands here for an eager tensor."""
        if not isinstance(source, _native.EagerBase):
            raise InvalidArgumentError(None, None, f"{source!r} is from another graph")
        key = source._key  # type: ignore[attr-defined]
        if key not in self._captured:
            with self._only_within():
                node = self._add_op(_native.Op("Const", {"value": source}), [], None, self._site("Const"))
            self._captured[key] = source, (node, 0)
        return self._tensor(self._captured[key][1])


class Operation(_native.NodeBase, members.Element):
    """One node of a graph, with its inputs and outputs. Fetching it runs it and gives `None`.

    Example:
        ```python
        with hilt.Graph().as_default():
            y = hilt.tanh(hilt.placeholder(hilt.float32, name="x"))

        print(y.op.type, y.op.inputs[0].name)  # Tanh x:0
        ```
    """

    if TYPE_CHECKING:
        # As in `Graph`.
        @property
        def name(self) -> str: ...
        @property
        def type(self) -> str: ...
        @property
        def device(self) -> str: ...

    def __init__(self, graph: Graph, node: int) -> None:
        self._graph, self._number, self._output_count = graph, node, self._edges()[2]

    def _record_for(self, graph: Graph) -> members.Record | None:
        return members.Record(Graph._operation, self._number) if graph is self._graph else None

    @property
    def graph(self) -> Graph:
        """The graph that it is in."""
        return self._graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that it reads."""
        return tuple(map(self._graph._tensor, self._edges()[0]))

    @property
    def control_inputs(self) -> list[Operation]:
        """The ops that must run before it."""
        return list(map(self._graph._operation, self._edges()[1]))

    @property
    def outputs(self) -> list[Tensor]:
        """The tensors that it gives."""
        return [self._graph._tensor((self._number, index)) for index in range(self._output_count)]

    @property
    def node_def(self) -> NodeDef:
        """A copy of the node that has its name in `Graph.as_graph_def`."""
        from hilt._export.graphs import Export

        return Export(self._graph).node_def(self)

    def get_attr(self, name: str) -> Any:
        """Returns the value of an attribute of `node_def`, or raises `ValueError`."""
        from hilt._protos.values import attr_value

        if (attr := self.node_def.attr.get(name)) is None:
            raise _invalid(f"op {self.name!r} has no attribute {name!r}")
        return attr_value(attr)

    def values(self) -> tuple[Tensor, ...]:
        """Returns `outputs`."""
        return tuple(self.outputs)

    def run(self, feed_dict: Mapping[Any, Any] | None = None, session: Session | None = None) -> None:
        """Runs it in `session`, or in the default one."""
        defaults.session(session).run(self, feed_dict)

    def __repr__(self) -> str:
        return f"<hilt.Operation {self.name!r} type={self.type!r}>"


@contextlib.contextmanager
def _eager_name_scope(name: str) -> Iterator[str]:
    prefix = name if not name or name.endswith("/") else f"{defaults.state.prefix}{name}/"
    with defaults.setting("prefix", prefix or ""):
        yield defaults.state.prefix


def name_scope(name: str) -> AbstractContextManager[str]:
    """Returns a context manager that puts `name/` before the names of new ops, or eagerly of new variables.

    Args:
        name: The scope's name. In a graph, a name that is already in use gets a suffix such as `_1`.

    Example:
        ```python
        with hilt.Graph().as_default(), hilt.name_scope("encoder"):
            print(hilt.constant(1, name="one").name)  # encoder/one:0
        ```
    """
    graph = defaults.graph()
    return graph.name_scope(name) if graph else _eager_name_scope(name)


def device(device_name: str | None) -> AbstractContextManager[Any]:
    """Returns a context manager whose ops run on a given device.

    Args:
        device_name: A name such as `"cpu:1"` or `"cuda:0"`, or `None` for the default device.

    Raises:
        InvalidArgumentError: The name is malformed.

    Example:
        ```python
        with hilt.device("cpu:1"):
            print(hilt.ones([2]).device.endswith("CPU:1"))  # True
        ```
    """
    if graph := defaults.graph():
        return graph.device(device_name)
    return defaults.setting("device", _native.device_name(device_name) if device_name else None)
