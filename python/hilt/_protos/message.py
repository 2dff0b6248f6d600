"""Messages that can be read and edited as those of `protobuf` can.

A message is decoded when a field of it is first used, and keeps its bytes until it changes. So weights are
not copied, and an unchanged part is written as it was read. Fields that are not declared are carried along.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from hilt._protos import text, wire
from hilt._protos.containers import Map, Repeated
from hilt._protos.wire import DELIMITED, Buffer, varint
from hilt.errors import ResourceExhaustedError, _mistyped

_MAX_BYTES = 2**31 - 1


class Field:
    """One field. `kind` names a scalar type or gives a class, and `form` is `list`, `dict` or `"oneof"`."""

    def __init__(self, number: int, kind: str | Callable[[], type[Message]], form: Any = None) -> None:
        self.number, self.form, self.is_scalar = number, form, isinstance(kind, str)
        self.kind: Any = kind
        self.wire_type, self.default = wire.SCALARS[kind if isinstance(kind, str) else "bytes"]

    def __set_name__(self, owner: type[Message], name: str) -> None:
        self.name = name
        owner._declared = {**owner._declared, self.number: self}

    def __get__(self, message: Message | None, owner: type | None = None) -> Any:
        if message is None:
            return self
        values = message._decoded()
        if (value := values.get(self)) is not None:
            return bytes(value) if type(value) is memoryview else value
        if self.form in (list, dict):
            return values.setdefault(self, (Repeated if self.form is list else Map)(message, self))
        if self.is_scalar:
            return self.default
        child = values[self] = self.read(b"", weakref.ref(message))[0]
        child._absent_from = self
        return child

    def __set__(self, message: Message, value: Any) -> None:
        if self.form in (list, dict) or not self.is_scalar:
            raise AttributeError(f"field {self.name!r} cannot be assigned: change it in place")
        value = wire.checked(self.kind, value)
        if self.form is None and self.kind == "string" and value == self.__get__(message):
            return  # Scripts clear every node's device, which need not cost a graph its bytes.
        message._changed()
        message._choose(self)
        message._decoded()[self] = value

    def read(self, data: Buffer, parent: Callable[[], Message | None]) -> list[Any]:
        """The values in `data`."""
        if self.is_scalar:
            values = wire.decode(self.kind, data)
            return [bytes(values[0])] if self.kind == "bytes" and self.form is list else values
        child = self.kind()._over(data)
        child._parent = parent
        return [child]

    def admit(self, value: Any, parent: Callable[[], Message | None]) -> Any:
        """What the field holds for `value`: of a message or a dict of its fields, a copy."""
        if self.is_scalar:
            return wire.checked(self.kind, value)
        child = self.kind()(**value) if isinstance(value, Mapping) else self.kind()._copy_of(value)
        child._parent = parent
        return child

    def write(self, values: list[Any], pieces: list[Buffer], number: int | None = None) -> int:
        """Appends one value, or any number of packed ones, and returns the size."""
        wire_type = DELIMITED if self.form is list else self.wire_type
        at = len(pieces)
        pieces.append(varint((number or self.number) << 3 | wire_type))
        if self.is_scalar:
            pieces.append(wire.encode(self.kind, values))
        size = len(pieces[-1]) if self.is_scalar else values[0]._write(pieces)
        pieces[at] = bytes(pieces[at]) + (varint(size) if wire_type == DELIMITED else b"")
        return len(pieces[at]) + size


_KEY = Field(1, "string")


class Message:
    """A protocol buffer. Its fields can be given by name."""

    __slots__ = ("__weakref__", "_absent_from", "_bytes", "_parent", "_unknown", "_values")
    _declared: ClassVar[dict[int, Field]] = {}
    # The name of the group of its fields that exclude each other, if it has one.
    _oneof: ClassVar[str | None] = None
    _bytes: Buffer | None
    _values: dict[Field, Any] | None
    _unknown: list[Buffer]
    _parent: Callable[[], Message | None]
    # The field of its parent that it was looked up in, but that it is not set in until it changes.
    _absent_from: Field | None

    def __init__(self, **fields: Any) -> None:
        self._bytes, self._values, self._parent, self._absent_from = b"", None, type(None), None
        for name, value in fields.items():
            field = self._field(name)
            if value is None:
                continue
            if field.form in (list, dict):
                getattr(self, name).MergeFrom(value)
            elif field.is_scalar:
                setattr(self, name, value)
            else:
                self._changed()
                self._choose(field)
                self._decoded()[field] = field.admit(value, weakref.ref(self))

    @classmethod
    def _over(cls, data: Buffer) -> Self:
        message = cls()
        message._bytes = data
        return message

    @classmethod
    def _copy_of(cls, other: Any) -> Self:
        """`other` may be TensorFlow's own message of this name."""
        if type(other).__name__ != cls.__name__:
            raise _mistyped(f"expected a {cls.__name__}, but got {type(other).__name__}")
        return cls._over(other._encoded() if isinstance(other, Message) else other.SerializeToString())

    @classmethod
    def _field(cls, name: str) -> Field:
        if not isinstance(field := getattr(cls, name, None), Field):
            raise ValueError(f"{cls.__name__} has no field {name!r}")
        return field

    def _decoded(self) -> dict[Field, Any]:
        if self._values is not None:
            return self._values
        data, parent, unknown = memoryview(self._bytes or b""), weakref.ref(self), []
        values: dict[Field, Any] = {}
        for number, wire_type, first, start, end in wire.fields(data):
            field, part = self._declared.get(number), data[start:end]
            if field is None or wire_type not in (field.wire_type, DELIMITED if field.form else None):
                unknown.append(data[first:end])
            elif field.form is list:
                if field not in values:
                    values[field] = Repeated(self, field)
                list.extend(values[field], field.read(part, parent))
            elif field.form is dict:
                entry = {key: part[at:to] for key, _, _, at, to in wire.fields(part)}
                if field not in values:
                    values[field] = Map(self, field)
                name = wire.decode("string", entry.get(1, b""))[0]
                dict.__setitem__(values[field], name, field.read(entry.get(2, b""), parent)[0])
            elif wire_type != field.wire_type:
                unknown.append(data[first:end])
            else:
                # The parts of a message are merged, and the last of anything else counts.
                whole = (
                    b"".join([values[field]._bytes, part])
                    if field in values and not field.is_scalar
                    else part
                )
                if field.form == "oneof":
                    values = {other: value for other, value in values.items() if other.form != "oneof"}
                values[field] = field.read(whole, parent)[0]
        self._values, self._unknown = values, list(unknown)
        return values

    def _changed(self) -> None:
        message: Message | None = self
        while message is not None:
            message._decoded()
            field, parent = message._absent_from, message._parent()
            message._bytes = message._absent_from = None
            if field is not None and parent is not None:
                parent._choose(field)
            message = parent

    def _choose(self, field: Field) -> None:
        """Clears the other fields of its oneof."""
        if field.form == "oneof":
            for other, _ in self._present():
                if other.form == "oneof" and other is not field:
                    del self._decoded()[other]

    def _present(self) -> list[tuple[Field, Any]]:
        def is_set(field: Field, value: Any) -> bool:
            if isinstance(value, Message):
                return value._absent_from is None
            return field.form == "oneof" or bool(value)

        found = [(field, value) for field, value in self._decoded().items() if is_set(field, value)]
        return sorted(found, key=lambda pair: pair[0].number)

    def _if_set(self, name: str) -> Field | None:
        """The field of this name, or of this oneof, if it is set."""
        wanted = self.WhichOneof(name) if name == self._oneof else self._field(name).name
        return next((field for field, _ in self._present() if field.name == wanted), None)

    def _write(self, pieces: list[Buffer]) -> int:
        if self._bytes is not None:
            pieces.append(self._bytes)
            return len(self._bytes)
        size = 0
        for field, value in self._present():
            if field.form is dict:
                for key in sorted(value):
                    entry: list[Buffer] = []
                    inner = _KEY.write([key], entry) + field.write([value[key]], entry, 2)
                    pieces += [header := varint(field.number << 3 | DELIMITED) + varint(inner), *entry]
                    size += len(header) + inner
            elif field.form is list and field.wire_type == DELIMITED:
                size += sum(field.write([item], pieces) for item in value)
            else:
                size += field.write(value if field.form is list else [value], pieces)
        pieces += self._unknown
        return size + sum(map(len, self._unknown))

    def _encoded(self) -> Buffer:
        if self._bytes is not None:
            return self._bytes
        pieces: list[Buffer] = []
        self._write(pieces)
        return b"".join(pieces)

    def _become(self, data: Buffer) -> None:
        before, self._bytes, self._values = self._values, b"", None
        self._changed()
        self._refill(data, before)

    def _refill(self, data: Buffer, before: dict[Field, Any] | None) -> None:
        """As in `protobuf`, a field that was looked up while it was not set stays the message's own."""
        self._bytes, self._values = data, None
        for field, held in (before or {}).items():
            if isinstance(held, Repeated) and not held:
                list.extend(held, self._decoded().get(field, ()))
            elif isinstance(held, Map) and not held:
                dict.update(held, self._decoded().get(field, ()))
            elif not isinstance(held, Message) or held._absent_from is None:
                continue
            elif (new := self._decoded().get(field)) is not None:
                held._absent_from = None
                held._refill(new._bytes, held._values)
            self._decoded()[field] = held

    def _check(self, data: bytes) -> None:
        """Raises if `data` is not such a message."""
        self._over(data)._decoded()

    @classmethod
    def FromString(cls, serialized: bytes) -> Self:
        """Returns the message in these bytes."""
        message = cls()
        message.ParseFromString(serialized)
        return message

    def ParseFromString(self, serialized: bytes) -> int:
        """Makes this the message in these bytes, and returns their number."""
        if isinstance(serialized, str):
            raise _mistyped("expected bytes, but got text: open the file with mode 'rb'")
        data = serialized if type(serialized) is bytes else bytes(memoryview(serialized))
        self._check(data)
        self._become(data)
        return len(data)

    def MergeFromString(self, serialized: bytes) -> int:
        """As `MergeFrom`, of the message in these bytes. Returns their number."""
        self.MergeFrom(self.FromString(serialized))
        return len(serialized)

    def SerializeToString(self, deterministic: bool = True) -> bytes:
        """Returns its bytes, which are always deterministic."""
        pieces: list[Buffer] = []
        if self._write(pieces) > _MAX_BYTES:
            raise ResourceExhaustedError(None, None, f"a {type(self).__name__} cannot have 2 GiB or more")
        return b"".join(pieces)

    def ByteSize(self) -> int:
        """Returns the number of its bytes."""
        return self._write([])

    def CopyFrom(self, other: Any) -> None:
        """Makes this a copy of `other`."""
        if other is not self:
            self._become(self._copy_of(other)._encoded())

    def MergeFrom(self, other: Any) -> None:
        """Takes the fields that are set in `other`, and appends its repeated ones."""
        for field, value in (source := self._copy_of(other))._present():
            if field.is_scalar and field.form not in (list, dict):
                setattr(self, field.name, getattr(source, field.name))
            else:
                getattr(self, field.name).MergeFrom(value)
        self._changed()
        self._unknown += source._unknown

    def SetInParent(self) -> None:
        """Makes it count as set in the message that it is a field of."""
        self._changed()

    def Clear(self) -> None:
        """Clears all its fields."""
        self._become(b"")

    def ClearField(self, field_name: str) -> None:
        """Clears one field, or whichever is set of a group that exclude each other."""
        if (field := self._if_set(field_name)) is None:
            return
        if field.form in (list, dict):
            getattr(self, field.name).clear()
        else:
            self._changed()
            del self._decoded()[field]

    def HasField(self, field_name: str) -> bool:
        """Returns whether a field is set, or one of such a group."""
        return self._if_set(field_name) is not None

    def WhichOneof(self, oneof_group: str) -> str | None:
        """Returns the name of the field that is set, of those that exclude each other."""
        return next((field.name for field, _ in self._present() if field.form == "oneof"), None)

    def ListFields(self) -> list[tuple[Field, Any]]:
        """Returns each field that is set, which has a `name` and a `number`, with its value."""
        return [(field, getattr(self, field.name)) for field, _ in self._present()]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message) or type(other) is not type(self):
            return NotImplemented
        if self._bytes is not None and self._bytes == other._bytes:
            return True
        return self._present() == other._present() and self._unknown == other._unknown

    __hash__ = None  # type: ignore[assignment]

    def __copy__(self) -> Self:
        return self._copy_of(self)

    def __deepcopy__(self, memo: Any) -> Self:
        return self._copy_of(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.FromString, (self.SerializeToString(),)

    def __repr__(self) -> str:
        return "".join(text.lines(self, is_whole=False))
