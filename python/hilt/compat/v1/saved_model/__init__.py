"""Loading a SavedModel into a session."""

from hilt.compat.v1.saved_model import loader, signature_constants, tag_constants
from hilt.compat.v1.saved_model.loader import load
from hilt.compat.v1.saved_model.signature_constants import DEFAULT_SERVING_SIGNATURE_DEF_KEY
from hilt.compat.v1.saved_model.tag_constants import SERVING, TRAINING

__all__ = [
    "DEFAULT_SERVING_SIGNATURE_DEF_KEY",
    "SERVING",
    "TRAINING",
    "load",
    "loader",
    "signature_constants",
    "tag_constants",
]
