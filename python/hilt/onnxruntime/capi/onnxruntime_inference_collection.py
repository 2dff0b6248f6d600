"""Where onnxruntime defines its sessions and values."""

from hilt.onnxruntime._io_binding import IOBinding
from hilt.onnxruntime._ort_value import OrtValue
from hilt.onnxruntime._session import InferenceSession

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
