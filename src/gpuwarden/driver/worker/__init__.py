"""What runs inside the worker process. The agent process imports none of it."""

import importlib
import sys
from types import ModuleType


def _import_pynvml() -> None:
    """pynvml imports `find_library` and never calls it. The modules behind that take 1 MiB."""
    name = "ctypes.util"
    if name in sys.modules:
        return
    sys.modules[name] = stand_in = ModuleType(name)
    vars(stand_in)["find_library"] = lambda each: importlib.import_module(name).find_library(each)
    try:
        importlib.import_module("pynvml")
    finally:
        del sys.modules[name]


_import_pynvml()
