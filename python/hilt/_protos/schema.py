"""The messages of TensorFlow's graphs."""

from __future__ import annotations

from hilt import _native
from hilt._protos.message import Field, Message


class Opaque(Message):
    """A message that is only carried along."""

    __slots__ = ()


class TensorShapeProto(Message):
    """A shape. A size of -1 is unknown."""

    class Dim(Message):
        """One axis."""

        __slots__ = ()
        size = Field(1, "int64")
        name = Field(2, "string")

    __slots__ = ()
    dim = Field(2, lambda: TensorShapeProto.Dim, list)
    unknown_rank = Field(3, "bool")


class TensorProto(Message):
    """A tensor's value: see `make_ndarray` and `make_tensor_proto`."""

    __slots__ = ()
    dtype = Field(1, "dtype")
    tensor_shape = Field(2, lambda: TensorShapeProto)
    version_number = Field(3, "int32")
    tensor_content = Field(4, "bytes")
    float_val = Field(5, "float", list)
    double_val = Field(6, "double", list)
    int_val = Field(7, "int32", list)
    string_val = Field(8, "bytes", list)
    scomplex_val = Field(9, "float", list)
    int64_val = Field(10, "int64", list)
    bool_val = Field(11, "bool", list)
    dcomplex_val = Field(12, "double", list)
    half_val = Field(13, "int32", list)
    uint32_val = Field(16, "uint32", list)
    uint64_val = Field(17, "uint64", list)


class NameAttrList(Message):
    """A function, as an attribute names it."""

    __slots__ = ()
    name = Field(1, "string")
    attr = Field(2, lambda: AttrValue, dict)


class AttrValue(Message):
    """An attribute's value, which is in one of its fields."""

    class ListValue(Message):
        """A list of values, which are in one of its fields."""

        __slots__ = ()
        s = Field(2, "bytes", list)
        i = Field(3, "int64", list)
        f = Field(4, "float", list)
        b = Field(5, "bool", list)
        type = Field(6, "dtype", list)
        shape = Field(7, lambda: TensorShapeProto, list)
        tensor = Field(8, lambda: TensorProto, list)
        func = Field(9, lambda: NameAttrList, list)

    __slots__ = ()
    _oneof = "value"
    list = Field(1, lambda: AttrValue.ListValue, "oneof")
    s = Field(2, "bytes", "oneof")
    i = Field(3, "int64", "oneof")
    f = Field(4, "float", "oneof")
    b = Field(5, "bool", "oneof")
    type = Field(6, "dtype", "oneof")
    shape = Field(7, lambda: TensorShapeProto, "oneof")
    tensor = Field(8, lambda: TensorProto, "oneof")
    placeholder = Field(9, "string", "oneof")
    func = Field(10, lambda: NameAttrList, "oneof")


class NodeDef(Message):
    """One node. An input is `name`, `name:output`, or `^name` for a control input."""

    __slots__ = ()
    name = Field(1, "string")
    op = Field(2, "string")
    input = Field(3, "string", list)
    device = Field(4, "string")
    attr = Field(5, lambda: AttrValue, dict)
    experimental_debug_info = Field(6, lambda: Opaque)
    experimental_type = Field(7, lambda: Opaque)


class ArgDef(Message):
    __slots__ = ()
    name = Field(1, "string")
    type = Field(3, "dtype")


class OpDef(Message):
    __slots__ = ()
    name = Field(1, "string")
    input_arg = Field(2, lambda: ArgDef, list)
    output_arg = Field(3, lambda: ArgDef, list)


class FunctionDef(Message):
    __slots__ = ()
    signature = Field(1, lambda: OpDef)
    node_def = Field(3, lambda: NodeDef, list)
    ret = Field(4, "string", dict)
    attr = Field(5, lambda: AttrValue, dict)
    control_ret = Field(6, "string", dict)
    arg_attr = Field(7, lambda: Opaque, list)
    resource_arg_unique_id = Field(8, lambda: Opaque, list)


class FunctionDefLibrary(Message):
    __slots__ = ()
    function = Field(1, lambda: FunctionDef, list)
    gradient = Field(2, lambda: Opaque, list)


class VersionDef(Message):
    __slots__ = ()
    producer = Field(1, "int32")
    min_consumer = Field(2, "int32")
    bad_consumers = Field(3, "int32", list)


class GraphDef(Message):
    """A graph's nodes and functions."""

    __slots__ = ()
    node = Field(1, lambda: NodeDef, list)
    library = Field(2, lambda: FunctionDefLibrary)
    version = Field(3, "int32")
    versions = Field(4, lambda: VersionDef)
    debug_info = Field(5, lambda: Opaque)

    def _check(self, data: bytes) -> None:
        _native.check_graph_def(data)


class SaverDef(Message):
    """A saver's nodes and settings. `V1` and `V2` are the formats of checkpoints."""

    __slots__ = ()
    V1, V2 = 1, 2
    filename_tensor_name = Field(1, "string")
    save_tensor_name = Field(2, "string")
    restore_op_name = Field(3, "string")
    max_to_keep = Field(4, "int32")
    sharded = Field(5, "bool")
    keep_checkpoint_every_n_hours = Field(6, "float")
    version = Field(7, "int32")


class SaveSliceInfoDef(Message):
    __slots__ = ()
    full_name = Field(1, "string")
    full_shape = Field(2, "int64", list)
    var_offset = Field(3, "int64", list)
    var_shape = Field(4, "int64", list)


class VariableDef(Message):
    __slots__ = ()
    variable_name = Field(1, "string")
    initializer_name = Field(2, "string")
    snapshot_name = Field(3, "string")
    save_slice_info_def = Field(4, lambda: SaveSliceInfoDef)
    is_resource = Field(5, "bool")
    initial_value_name = Field(6, "string")
    trainable = Field(7, "bool")


def _list_of(name: str, kind: str) -> type[Message]:
    return type(name, (Message,), {"__slots__": (), "value": Field(1, kind, list)})


NodeList, BytesList = _list_of("NodeList", "string"), _list_of("BytesList", "bytes")
Int64List, FloatList = _list_of("Int64List", "int64"), _list_of("FloatList", "float")


class CollectionDef(Message):
    __slots__ = ()
    _oneof = "kind"
    node_list = Field(1, lambda: NodeList, "oneof")
    bytes_list = Field(2, lambda: BytesList, "oneof")
    int64_list = Field(3, lambda: Int64List, "oneof")
    float_list = Field(4, lambda: FloatList, "oneof")


class TensorInfo(Message):
    """A signature's tensor."""

    class CooSparse(Message):
        """The parts of a sparse one."""

        __slots__ = ()
        values_tensor_name = Field(1, "string")
        indices_tensor_name = Field(2, "string")
        dense_shape_tensor_name = Field(3, "string")

    class CompositeTensor(Message):
        """The parts of any other that has some."""

        __slots__ = ()
        type_spec = Field(1, lambda: Opaque)
        components = Field(2, lambda: TensorInfo, list)

    __slots__ = ()
    _oneof = "encoding"
    name = Field(1, "string", "oneof")
    dtype = Field(2, "dtype")
    tensor_shape = Field(3, lambda: TensorShapeProto)
    coo_sparse = Field(4, lambda: TensorInfo.CooSparse, "oneof")
    composite_tensor = Field(5, lambda: TensorInfo.CompositeTensor, "oneof")


class SignatureDef(Message):
    """One way to run a model."""

    __slots__ = ()
    inputs = Field(1, lambda: TensorInfo, dict)
    outputs = Field(2, lambda: TensorInfo, dict)
    method_name = Field(3, "string")


class MetaInfoDef(Message):
    """A graph's tags, and what wrote it."""

    __slots__ = ()
    meta_graph_version = Field(1, "string")
    tags = Field(4, "string", list)
    tensorflow_version = Field(5, "string")
    tensorflow_git_version = Field(6, "string")
    stripped_default_attrs = Field(7, "bool")


class MetaGraphDef(Message):
    """A graph with its saver, its collections and its signatures: what a `.meta` file has."""

    __slots__ = ()
    meta_info_def = Field(1, lambda: MetaInfoDef)
    graph_def = Field(2, lambda: GraphDef)
    saver_def = Field(3, lambda: SaverDef)
    collection_def = Field(4, lambda: CollectionDef, dict)
    signature_def = Field(5, lambda: SignatureDef, dict)


class SavedModel(Message):
    __slots__ = ()
    meta_graphs = Field(2, lambda: MetaGraphDef, list)
