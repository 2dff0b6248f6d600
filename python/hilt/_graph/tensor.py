"""Tensors: what all have in common, and those of a graph."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from hilt import _native
from hilt._graph import defaults, dtypes, members
from hilt._graph.shapes import ShapeLike, TensorShape
from hilt.errors import _mistyped

if TYPE_CHECKING:
    from hilt._graph.graph import Graph, Operation
    from hilt._graph.values import Array
    from hilt._ops.operators import Operators
    from hilt._runtime.session import Session
else:
    # The operators are ops, which need tensors. So their module gives them to `Operand` once it has both.
    Operators = object


class Operand(Operators):
    """A tensor, or a variable, which stands for its value. It has Python's operators and indexing."""

    __slots__ = ()
    # Makes numpy leave `array + tensor` to the tensor.
    __array_priority__ = 100

    @property
    def dtype(self) -> dtypes.DType:
        """The type of its elements."""
        raise NotImplementedError

    @property
    def shape(self) -> TensorShape:
        """What is known of its shape."""
        raise NotImplementedError

    @property
    def ndim(self) -> int | None:
        """The number of its axes, or `None` if that is unknown."""
        return self.shape.rank

    def get_shape(self) -> TensorShape:
        """Returns `shape`."""
        return self.shape

    def set_shape(self, shape: ShapeLike) -> None:
        """Declares more of its shape, or raises `ValueError` if it cannot have that one.

        Later ops of a graph are inferred from it, and a run in which the tensor has another shape fails.
        A session does not check the runs that it has compiled before.
        """
        self.shape.merge_with(shape)

    def _as_tensor(self) -> Tensor:
        raise NotImplementedError

    def _is_feed_key(self) -> bool:
        """Whether it belongs to a graph that sessions run, so that `==` must be identity."""
        return False


class Tensor(Operand):
    """An array of elements of one dtype, which ops take and return.

    An eager tensor has a value that never changes. Read it with `numpy()`, `float()`, `int()`, `np.asarray`
    or `np.from_dlpack`. A graph tensor has no value until a session computes it, and has a `name`, an `op`
    and a `graph` instead.

    Both kinds have Python's operators and indexing. `==` compares elements, except on the tensors of a
    `Graph`, which compare by identity so that they can be the keys of a `feed_dict`.

    Example:
        ```python
        x = hilt.constant([[1.0, 2.0], [3.0, 4.0]])
        print(x.shape, x.dtype, len(x))  # (2, 2) hilt.float32 2
        print((x[0] * 10).numpy(), float(x[1, 1]))  # [10. 20.] 4.0
        print(np.from_dlpack(x).sum())  # 10.0
        ```
    """

    __slots__ = ()

    if TYPE_CHECKING:
        # The subclasses define these, and most are in only one of the two.
        _rows: Tensor | None
        _position: tuple[int, int]

        def numpy(self) -> Any:
            """Returns a copy of an eager tensor's value, as a numpy array or, for rank 0, a scalar."""

        @property
        def device(self) -> str:
            """The full name of the device that holds an eager tensor, or that of a graph tensor's op."""

        @property
        def name(self) -> str:
            """A graph tensor's name, such as `"x:0"`, which is unique in its graph."""

        @property
        def op(self) -> Operation:
            """The op that produces a graph tensor."""

        @property
        def value_index(self) -> int:
            """The position of a graph tensor among its op's outputs."""

        @property
        def graph(self) -> Graph:
            """The graph that a graph tensor belongs to."""

        def consumers(self) -> list[Operation]:
            """Returns the ops that read a graph tensor."""

        def eval(self, feed_dict: Mapping[Any, Any] | None = None, session: Session | None = None) -> Any:
            """Returns a graph tensor's value in `session`, or in the default session."""

        def __hash__(self) -> int: ...
        def __bool__(self) -> bool: ...
        def __int__(self) -> int: ...
        def __float__(self) -> float: ...
        def __index__(self) -> int: ...
        def __len__(self) -> int: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array: ...
        def __dlpack__(
            self,
            *,
            stream: Any = None,
            max_version: tuple[int, int] | None = None,
            dl_device: tuple[int, int] | None = None,
            copy: bool | None = None,
        ) -> Any: ...
        def __dlpack_device__(self) -> tuple[int, int]: ...

    @property
    def _key(self) -> Hashable:
        """The same for two tensors if they are one for differentiation."""
        return id(self)

    def _as_tensor(self) -> Tensor:
        return self


class GraphTensor(_native.TensorBase, Tensor, members.Element):
    """One output of an op."""

    __array_ufunc__ = None
    __hash__ = object.__hash__
    # See `hilt._gradients.sparse`.
    _rows: Tensor | None = None

    def __init__(self, op: Operation, index: int) -> None:
        self._op, self._position = op, (op._number, index)
        code, dims = self._declared()
        self._dtype = dtypes.from_code(code)
        self._shape = TensorShape._from_native(dims)

    def _record_for(self, graph: Graph) -> members.Record | None:
        return members.Record(type(graph)._tensor, self._position) if graph is self.graph else None

    @property
    def op(self) -> Operation:
        """The op that gives it."""
        return self._op

    @property
    def value_index(self) -> int:
        """Which of the op's outputs it is."""
        return self._position[1]

    @property
    def graph(self) -> Graph:
        """The graph that it is in."""
        return self._op.graph

    @property
    def device(self) -> str:
        """The device of its op."""
        return self._op.device

    @property
    def dtype(self) -> dtypes.DType:
        """The type of its elements."""
        return self._dtype

    @property
    def shape(self) -> TensorShape:
        """What is known of its shape before any run."""
        return self._shape

    def set_shape(self, shape: ShapeLike) -> None:
        """As for any tensor, of which only a graph's can learn more."""
        merged = self._shape.merge_with(shape)
        if merged != self._shape:
            self._narrow(merged._native() or ())
            self._shape = merged

    def consumers(self) -> list[Operation]:
        """Returns the ops that read it."""
        return list(map(self.graph._operation, self._consumers()))

    def eval(self, feed_dict: Mapping[Any, Any] | None = None, session: Session | None = None) -> Any:
        """Returns its value in `session`, or in the default one."""
        return defaults.session(session).run(self, feed_dict)

    def _is_feed_key(self) -> bool:
        return not self.graph._in_function

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "numpy":
                raise AttributeError(f"{self!r} has no value yet, so no numpy(): fetch it with Session.run")
            return object.__getattribute__(self, name)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value yet, so Python cannot branch or loop on it: "
            "use hilt.cond or hilt.while_loop"
        )

    __index__ = __float__ = __bool__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise _mistyped(f"{self!r} has no value until it is run")

    def __repr__(self) -> str:
        return f"<hilt.Tensor {self.name!r} shape={self._shape} dtype={self._dtype.name}>"
