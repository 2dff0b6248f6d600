"""Local files."""

from hilt.compat.v1.gfile import Exists, GFile

exists = Exists

__all__ = ["GFile", "exists"]
