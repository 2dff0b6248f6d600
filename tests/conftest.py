import os
import signal

# On some CPUs TensorFlow would use oneDNN, which has its own answers for NaNs and empty windows.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

# onnxruntime would report to its makers from its first import on.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# A shell starts a background job with Ctrl-C ignored, which the tests and their children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
