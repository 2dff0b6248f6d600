"""What scripts call to quieten TensorFlow. Hilt logs nothing, so any level is met."""

from logging import DEBUG, ERROR, FATAL, INFO, WARN

__all__ = ["DEBUG", "ERROR", "FATAL", "INFO", "WARN", "set_verbosity"]


def set_verbosity(v: int | str) -> None:
    """Does nothing."""
