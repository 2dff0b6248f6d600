"""`hilt exec` puts this folder first on PYTHONPATH. This module, once imported, gives way to Hilt's."""

import sys

del sys.modules[__name__]

import hilt.onnxruntime  # noqa: E402

hilt.onnxruntime.install()


def __getattr__(name: str) -> object:
    """A thread that began its own import before the `del` above is left with this module."""
    return getattr(hilt.onnxruntime, name)
