"""The usual tags of a SavedModel's graphs."""

SERVING = "serve"
TRAINING = "train"
