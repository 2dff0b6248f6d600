"""Inputs and outputs that are chosen once, for any number of runs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hilt._graph.values import Array
from hilt.onnxruntime import _errors, _types
from hilt.onnxruntime._options import RunOptions
from hilt.onnxruntime._ort_value import CPU, OrtValue, device_for

if TYPE_CHECKING:
    from hilt.onnxruntime._session import InferenceSession

_RUN_ERRORS = (
    ValueError,
    _errors.Fail,
    _errors.InvalidArgument,
    _errors.NotImplemented,
    _errors.RuntimeException,
)


def _at_address(device: str, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """A value over memory that the caller keeps alive."""
    if device != CPU:
        raise RuntimeError(
            "Hilt does not take addresses on a GPU: use bind_ortvalue_input or bind_ortvalue_output, "
            "and OrtValue.from_dlpack for another library's tensor"
        )
    dtype, count = _types.from_element_type(element_type), math.prod(shape)
    if min(shape, default=0) < 0 or (count and not address):
        raise RuntimeError(f"there is no tensor of shape {list(shape)} at address {address}")
    memory: Any = (ctypes.c_char * (count * dtype.itemsize)).from_address(address) if count else bytearray()
    return OrtValue(np.frombuffer(memory, dtype).reshape(shape))


class IOBinding:
    """The values that `InferenceSession.run_with_iobinding` reads and writes."""

    def __init__(self, session: InferenceSession) -> None:
        self._runner = session._sess
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue] = {}
        # The outputs whose memory the caller has given, so that their shapes are fixed.
        self._preallocated: set[str] = set()

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Binds an array, which each run reads as it is then."""
        dtype = _types.from_notation(self._runner.input_kinds.get(name, ""))
        array = np.array(arr_on_cpu, dtype) if isinstance(arr_on_cpu, list) else arr_on_cpu
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds the CPU's memory at an address."""
        self.bind_ortvalue_input(
            name, _at_address(device_for(device_type, device_id), element_type, shape, buffer_ptr)
        )

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds a value, such as an output of any session, without a copy."""
        if name not in self._runner.input_kinds:
            raise RuntimeError(f"Failed to find input name in the mapping: {name!r}")
        self._inputs[name] = _checked(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Asks for an output on a device, or in the CPU's memory at an address."""
        device = device_for(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None, device=device)
            self._preallocated.discard(name)
        elif element_type is None or shape is None:
            raise ValueError("with buffer_ptr, element_type and shape must be given too")
        else:
            self.bind_ortvalue_output(name, _at_address(device, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Asks for an output to be written into a value of its type and shape."""
        self._outputs[name] = _checked(ortvalue)
        self._preallocated.add(name)

    def get_outputs(self) -> list[OrtValue]:
        """Returns the outputs in the order in which they were bound. The next run writes into them again."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Returns a copy of each output, as `run` would give it."""
        return [
            np.array(each.numpy()) if each.is_tensor() else each._value for each in self._outputs.values()
        ]

    def clear_binding_inputs(self) -> None:
        """Forgets the inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forgets the outputs."""
        self._outputs.clear()
        self._preallocated.clear()

    def synchronize_inputs(self) -> None:
        """Does nothing, as a run waits for its inputs."""

    def synchronize_outputs(self) -> None:
        """Does nothing, as whatever reads an output waits for it."""

    def _run(self, options: RunOptions | None) -> None:
        bound, kinds = self._outputs, self._runner.output_kinds
        if not bound:
            raise RuntimeError("Error in execution: At least one output should be requested.")
        is_tensor = {name: kinds.get(name, "").startswith("tensor") for name in bound}
        kept = tuple(name for name, value in bound.items() if value._device != CPU and is_tensor[name])
        try:
            results = self._runner.run(tuple(bound), self._inputs, options, kept)
        except _RUN_ERRORS as error:
            raise RuntimeError(f"Error in execution: {error}") from error
        made = {
            name: OrtValue(result, kinds[name], bound[name]._device if name in kept else CPU)
            for name, result in zip(bound, results, strict=True)
        }
        fitting = {name for name, value in made.items() if _fits(value, bound[name])}
        for name in sorted(self._preallocated - fitting):
            if is_tensor[name] and bound[name].has_value():
                raise RuntimeError(
                    f"Error in execution: output {name!r} is a {kinds[name]} of shape {made[name].shape()}, "
                    f"but is bound to a {bound[name].data_type()} of shape {bound[name].shape()}"
                )
        for name, value in made.items():
            if name in fitting:
                bound[name].update_inplace(value)
            else:
                bound[name] = value


def _checked(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise AttributeError(f"expected an OrtValue, but got {type(value).__name__}")
    return value


def _fits(value: OrtValue, place: OrtValue) -> bool:
    both = value.is_tensor() and place.is_tensor()
    return both and value.shape() == place.shape() and value.data_type() == place.data_type()
