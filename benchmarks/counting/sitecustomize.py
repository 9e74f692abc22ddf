"""On PYTHONPATH, makes a worker of any release log its NVML calls to the file NVML_CALLS."""

import os
import sys
from typing import Any

if "gpuwarden.driver.worker" in sys.orig_argv:
    import pynvml

    log = os.open(os.environ["NVML_CALLS"], os.O_WRONLY | os.O_APPEND)
    look_up = pynvml._nvmlGetFunctionPointer

    def logged(name: str) -> Any:
        function = look_up(name)

        def call(*args: Any) -> Any:
            os.write(log, f"{name}\n".encode())
            return function(*args)

        return call

    pynvml._nvmlGetFunctionPointer = logged
