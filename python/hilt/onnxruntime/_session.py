"""`InferenceSession`."""

from __future__ import annotations

import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hilt import _native
from hilt._graph.description import Description
from hilt._graph.graph import Graph
from hilt._models.loading import load
from hilt._runtime import spare_threads
from hilt._runtime.session import Session
from hilt.errors import OpError
from hilt.onnxruntime import _description, _errors, _providers
from hilt.onnxruntime._description import ModelMetadata, NodeArg
from hilt.onnxruntime._errors import InvalidProtobuf, NoSuchFile, status
from hilt.onnxruntime._io_binding import IOBinding
from hilt.onnxruntime._options import RunOptions, SessionOptions
from hilt.onnxruntime._ort_value import OrtValue
from hilt.onnxruntime._profiler import Profiler
from hilt.onnxruntime._providers import ProviderOptions, Providers
from hilt.onnxruntime._runner import Runner


def _load(source: str | bytes) -> tuple[Graph, Description]:
    if isinstance(source, str) and not os.path.isfile(source):
        kind, cause = (
            (InvalidProtobuf, "It is no file")
            if os.path.exists(source)
            else (NoSuchFile, "File doesn't exist")
        )
        raise status(kind, f"Load model from {source!r} failed. {cause}")
    try:
        graph = load(source)
    except OpError as error:
        raise _errors.at_load(error) from error
    if graph._description is None:
        raise status(InvalidProtobuf, "this is a TensorFlow model, which hilt.load reads")
    if missing := graph.unsupported_ops():
        raise _errors.for_missing(missing)
    return graph, graph._description


def _names(output_names: Iterable[str] | None) -> tuple[str, ...]:
    if not output_names:
        return ()
    if isinstance(output_names, str):
        raise TypeError(f"output_names must be a list of names, such as [{output_names!r}]")
    return tuple(output_names)


class InferenceSession:
    """An ONNX model that is ready to run, with onnxruntime's interface. Many threads may run it at once.

    The exceptions that have onnxruntime's names are in `hilt.onnxruntime.capi.onnxruntime_pybind11_state`.

    Args:
        path_or_bytes: The path of an ONNX file, or its contents.
        sess_options: Options, such as the number of threads.
        providers: Execution providers, in order of preference. The model runs on the device of the first that
            this machine has, and otherwise on the CPU.
        provider_options: A dict of options for each provider.
        **kwargs: With `enable_fallback=0`, malformed providers are an error rather than a warning. Other
            keywords tune onnxruntime, and have no effect.

    Raises:
        NoSuchFile: The file does not exist.
        InvalidProtobuf: The file is not an ONNX model.
        NotImplemented: The model needs an operator that Hilt lacks. For an operator that no standard defines,
            the error is `InvalidGraph` or `Fail`, as in onnxruntime.
        ValueError: The providers are malformed, and `enable_fallback` is 0.

    Example:
        ```python
        import hilt.onnxruntime as ort

        sess = ort.InferenceSession("silero_vad.onnx", providers=["CPUExecutionProvider"])
        print([output.name for output in sess.get_outputs()])  # ['output', 'stateN']
        ```
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be SessionOptions, not {type(sess_options).__name__}")
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        # onnxruntime's sessions have these private names too.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = options = sess_options._copy() if sess_options else SessionOptions()
        self.__profiler = profiler = (
            Profiler(options.profile_file_prefix) if options.enable_profiling else None
        )
        start = time.perf_counter()
        self.__graph, self.__description = _load(source)
        if profiler:
            profiler.add_phase("model_loading_uri" if self._model_path else "model_loading_array", start)
        try:
            self.__place(providers, provider_options)
        except ValueError as error:
            if not int(kwargs.get("enable_fallback", 1)):
                raise
            warnings.warn(f"{error}; falling back to the CPU", stacklevel=2)
            self.__place(None, None)
        if copy := options.optimized_model_filepath:
            _write_copy(source, copy)
        if profiler:
            weakref.finalize(self, profiler.end)

    def __place(self, providers: Providers, provider_options: ProviderOptions) -> None:
        (device, usable), start = _providers.choose(providers, provider_options), time.perf_counter()
        try:
            self._sess = Runner(self.__graph, self.__description, device, self._sess_options, self.__profiler)
        except OpError as error:
            raise _errors.at_load(error) from error
        self._provider_options = usable
        if self.__profiler:
            self.__profiler.add_phase("session_initialization", start)

    @property
    def hilt_session(self) -> Session:
        """The `hilt.Session` behind it, for streams, handles and the debugger."""
        return self._sess.session

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Runs the model.

        Args:
            output_names: The names of the outputs to compute, or `None` for all of them.
            input_feed: Maps the name of each input to its value. An array must have its input's own dtype.
            run_options: Options whose `terminate` flag stops the run from another thread.

        Returns:
            A list of the outputs, in the order in which they were named.

        Raises:
            ValueError: An input that has no default is missing.
            InvalidArgument: A name is unknown, or an input has the wrong dtype or shape.
            Fail: An operator cannot take its operands, or the run was terminated.

        Example:
            ```python
            import hilt.onnxruntime as ort

            sess = ort.InferenceSession("silero_vad.onnx")
            audio, state = np.zeros((1, 576), np.float32), np.zeros((2, 1, 128), np.float32)
            [speech] = sess.run(["output"], {"input": audio, "state": state, "sr": np.array(16000)})
            print(speech.shape)  # (1, 1)
            ```
        """
        return self._sess.run(_names(output_names), input_feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, and there calls `callback(results, user_data, error or "")`."""
        runner, names, feeds = self._sess, _names(output_names), dict(input_feed)
        runner.check_given(feeds.keys())

        def work() -> None:
            try:
                results, message = runner.run(names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        spare_threads.start(work)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """`run`, from values and to values on the CPU. To leave an output on a GPU, use `io_binding`."""
        for name, value in input_dict_ort_values.items():
            if not isinstance(value, OrtValue):
                raise AttributeError(f"input {name!r} is a {type(value).__name__}, not an OrtValue")
        runner = self._sess
        names = _names(output_names) or tuple(each.name for each in runner.outputs)
        results = runner.run(names, input_dict_ort_values, run_options)
        return [
            OrtValue(result, runner.output_kinds[name]) for name, result in zip(names, results, strict=True)
        ]

    def io_binding(self) -> IOBinding:
        """Returns an empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs on the binding's inputs, and leaves the outputs in it."""
        if iobinding._runner is not self._sess:
            raise ValueError("IOBinding must be used with the session that created it.")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        """Returns the inputs that have no default."""
        return list(self._sess.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """Returns the outputs."""
        return list(self._sess.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Returns the inputs that have a default."""
        return list(self._sess.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        """Returns what the file says of the model."""
        return _description.metadata(self.__description)

    def get_session_options(self) -> SessionOptions:
        """Returns a copy of the options that it was made with."""
        return self._sess_options._copy()

    def get_providers(self) -> list[str]:
        """Returns the usable ones of those asked for, and the CPU's. The first does the work."""
        return list(self._provider_options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Returns each provider's options."""
        return {name: dict(options) for name, options in self._provider_options.items()}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Moves the model to the first of `providers` that this machine has."""
        self.__place(providers, provider_options)

    def disable_fallback(self) -> None:
        """Does nothing: a run that loses its device is never tried again on another."""

    def enable_fallback(self) -> None:
        """Does nothing, as `disable_fallback`."""

    def end_profiling(self) -> str:
        """Writes the profile and returns its path, or returns `""` if none is being taken."""
        return self.__profiler.end() if self.__profiler else ""

    def get_profiling_start_time_ns(self) -> int:
        """Returns when profiling began, or 0."""
        return self.__profiler.start_time_ns if self.__profiler else 0

    def __repr__(self) -> str:
        return f"<hilt.onnxruntime.InferenceSession of {self.__graph!r} on {self.get_providers()[0]}>"


def _write_copy(source: str | bytes, path: str) -> None:
    """Programs load the optimised model next time. Plans are not stored, so it is the model itself."""
    if isinstance(source, str) and os.path.exists(path) and os.path.samefile(source, path):
        return
    try:
        _native.replace_file(path, source if isinstance(source, bytes) else Path(source).read_bytes())
    except OpError as error:
        raise _errors.at_load(error) from error
