"""Files, under TensorFlow's later names."""

from hilt.compat.v1.io import gfile

__all__ = ["gfile"]
