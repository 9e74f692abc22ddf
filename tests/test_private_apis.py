"""The few private names of pynvml and ctypes that the worker needs. An upgrade may break them."""

import ctypes
import re
from pathlib import Path

import pynvml
import pytest

from gpuwarden import driver
from gpuwarden.driver.worker import library
from gpuwarden.driver.worker.recorder import dereference
from gpuwarden.sim.nvml import Library


@pytest.fixture
def no_library(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


def test_pynvml_calls_the_installed_library(no_library, machine):
    machine.create("t4*3")
    assert library.installed_library() is None
    library.install_library(simulated := Library(machine.folder))
    assert library.installed_library() is simulated
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetCount() == 3
    pynvml.nvmlShutdown()


def test_a_function_of_a_c_library_is_found_or_reported_as_missing(no_library):
    with pytest.raises(pynvml.NVMLError_Uninitialized):
        library.has_function("abs")
    library.install_library(ctypes.CDLL(None))
    assert library.function_pointer("abs")(-7) == 7
    assert (library.has_function("abs"), library.has_function("nvmlMadeUp")) == (True, False)


def test_an_argument_is_followed_only_to_something_that_can_be_read():
    number = ctypes.c_uint(7)
    assert dereference(ctypes.byref(number)) is number
    assert dereference(ctypes.pointer(number)).value == 7
    null, opaque = ctypes.POINTER(ctypes.c_uint)(), ctypes.cast(8, pynvml.c_nvmlDevice_t)
    for argument in (null, opaque, number, 7, None):
        assert dereference(argument) is argument


def test_no_other_module_uses_a_private_name():
    private = re.compile(r"(pynvml|ctypes)\._|nvmlLib|\._obj\b|\.__[gs]et__")
    modules = Path(driver.__file__).parent.rglob("*.py")
    users = {path.name for path in modules if private.search(path.read_text())}
    assert users == {"library.py", "recorder.py"}
