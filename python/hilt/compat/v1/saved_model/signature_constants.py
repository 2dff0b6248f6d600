"""The usual name of a SavedModel's signature."""

DEFAULT_SERVING_SIGNATURE_DEF_KEY = "serving_default"
