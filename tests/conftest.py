import os

# On some CPUs TensorFlow would use oneDNN, which has its own answers for NaNs and empty windows.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
