"""Loads the native core. Where this Python cannot, `native` is None and pure Python serves."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import _native

    native = _native
# Builds without the GIL, and those that trace references, lay their objects out differently.
elif sys.implementation.name != "cpython" or "t" in sys.abiflags or hasattr(sys, "getobjects"):
    native = None
else:
    try:
        from . import _native as native
    except ImportError:
        native = None
