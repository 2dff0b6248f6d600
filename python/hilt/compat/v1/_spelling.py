"""Old spellings beside the new."""

from types import ModuleType
from typing import Any


def inherit(namespace: dict[str, Any], module: ModuleType) -> None:
    """Exports from `namespace` all that `module` does, keeping what it has defined for itself."""
    for name in module.__all__:
        namespace.setdefault(name, getattr(module, name))
    namespace["__all__"] = sorted({*namespace["__all__"], *module.__all__})


def either(new_name: str, new: Any, old_name: str, old: Any, default: Any = None) -> Any:
    """Returns whichever of the two was given."""
    if new is not None and old is not None:
        raise ValueError(f"{new_name} and {old_name} cannot both be given")
    return new if new is not None else old if old is not None else default
