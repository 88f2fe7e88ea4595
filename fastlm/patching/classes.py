"""A module is patched by moving it to a subclass of its own class, which holds no state."""

import functools
from typing import Any, ClassVar, SupportsIndex


class Patched:
    fastlm_classes: ClassVar[tuple[type, type]]  # the replacement and the original

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """The class has its original's name, under which pickle would not find it."""
        reduced = super().__reduce_ex__(protocol)
        if "fastlm_classes" not in vars(type(self)) or reduced[1] != (type(self),):
            return reduced
        return _blank, self.fastlm_classes, *reduced[2:]


def _blank(replacement: type, original: type) -> Any:
    return object.__new__(patched(replacement, original))


@functools.cache
def patched(replacement: type, original: type) -> type:
    """It keeps the original's names, by which transformers saves, shards and initialises modules."""
    namespace = {
        "fastlm_classes": (replacement, original),
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
    }
    # The original comes after what the replacement adds, and before the torch class that both derive from.
    return type(original.__name__, (Patched, replacement, original), namespace)


def unpatched(kind: type) -> type:
    if not issubclass(kind, Patched):
        return kind
    if "fastlm_classes" in vars(kind):
        return kind.fastlm_classes[1]
    # FSDP and parametrizations derive a class of their own from the one that they find.
    return type(kind.__name__, tuple(map(unpatched, kind.__bases__)), dict(vars(kind)))
