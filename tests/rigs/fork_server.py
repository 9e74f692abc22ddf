"""Starts gpuwarden's processes by forking one that has already imported the code.

The tests start many hundreds of commands and workers, and imports would take most of their CPU
time. Inside `forking()`, `subprocess.Popen` forks these programs instead of executing them. Each is
still a child process with its own arguments, environment, descriptors, signals and exit status.

A test that is about imports puts `NEW_INTERPRETER` before its command. `NO_FORK_SERVER=1 make test`
executes every program.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import inspect
import io
import os
import pickle
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import msgspec

# Any wrapper has this effect, since only the programs below are forked.
NEW_INTERPRETER = ("env",)

_COMMAND = str(Path(sys.executable).with_name("gpuwarden"))
_RIGS = str(Path(__file__).resolve().parent)
# PYTHONPATH may name one of these, since nothing in them hides a module that is already loaded.
_TOOL_FOLDERS = [str(Path(__file__).resolve().parents[2] / name) for name in ("tests", "tools")]
# An interpreter reads these as it starts, so a fork cannot have other values than its parent.
_START_VARIABLES = ("PYTHON", "LD_", "LANG", "LC_", "TZ")
_UNSUPPORTED_OPTIONS = ("executable", "preexec_fn", "shell", "uid", "gid", "gids")
_LATE_IMPORTS = ("httpcore2", "anyio._backends._asyncio", "charset_normalizer")
_COMMAND_LINE_BYTES = 4096
_PR_SET_CHILD_SUBREAPER = 36

_execute_child = subprocess.Popen._execute_child
_EXECUTE_SIGNATURE = inspect.signature(_execute_child)
# Kept alive in a child, since a stream that is freed writes out its parent's buffer.
_inherited_streams = []


class Launch(NamedTuple):
    """What a new process gets. `descriptors` maps the child's numbers to the parent's."""

    args: list[str]
    environ: dict[str, str]
    cwd: str
    new_session: bool
    descriptors: dict[int, int]


@contextlib.contextmanager
def forking():
    """Makes `subprocess.Popen` use a fork server, which starts when it is first needed."""
    server = _Server()
    if not os.environ.get("NO_FORK_SERVER"):
        _patch_popen(server.start)
    try:
        yield
    finally:
        subprocess.Popen._execute_child = _execute_child
        server.stop()


def _patch_popen(start):
    """Replaces the one private step of Popen that creates the process. Popen does all the rest."""
    own_variables = _start_variables(os.environ)

    def execute_child(process, *args):
        given = _EXECUTE_SIGNATURE.bind(process, *args).arguments
        environ = os.environ if given["env"] is None else given["env"]
        if not _can_fork(given) or _start_variables(environ) != own_variables:
            return _execute_child(process, *args)
        words = list(map(os.fsdecode, given["args"]))
        sys.audit("subprocess.Popen", words[0], words, given["cwd"], environ)
        streams = enumerate(given[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        descriptors = {number: number if source < 0 else source for number, source in streams}
        descriptors |= {each: each for each in given["pass_fds"]}
        cwd = str(Path(given["cwd"] or ".").absolute())
        process.pid = start(
            Launch(words, dict(environ), cwd, given["start_new_session"], descriptors)
        )
        process._child_created = True
        pipe_ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return process._close_pipe_fds(*(given[name] for name in pipe_ends))

    subprocess.Popen._execute_child = execute_child


def _can_fork(given):
    if any(given[name] for name in _UNSUPPORTED_OPTIONS) or isinstance(given["args"], str | Path):
        return False
    if sum(len(os.fsencode(each)) + 1 for each in given["args"]) >= _COMMAND_LINE_BYTES:
        return False
    match list(map(os.fsdecode, given["args"])):
        case [sys.executable, "-P", "-m", module, *_]:
            return module.startswith(("gpuwarden", "fuzz", "hardware"))
        case [sys.executable, "-P", script, *_]:
            return script.startswith(_RIGS)
        case words:
            return words[0] == _COMMAND


def _start_variables(environ):
    found = {name: text for name, text in environ.items() if name.startswith(_START_VARIABLES)}
    if found.get("PYTHONPATH") in _TOOL_FOLDERS:
        del found["PYTHONPATH"]
    return found


class _Server:
    """The test's side of the server."""

    def __init__(self):
        self._environ, self._lock = dict(os.environ), threading.Lock()
        self._channel = self._process = None

    def start(self, launch):
        """Returns the pid of a new child of this process."""
        with self._lock:
            if not self._process:
                self._start_server()
            # The server's child forks again and ends, and so the kernel hands its child to us.
            prctl = ctypes.CDLL(None).prctl
            prctl(_PR_SET_CHILD_SUBREAPER, 1)
            try:
                sources = list(launch.descriptors.values())
                socket.send_fds(self._channel, [pickle.dumps(tuple(launch))], sources)
                return int(self._channel.recv(20))
            finally:
                prctl(_PR_SET_CHILD_SUBREAPER, 0)

    def _start_server(self):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # The padding makes room for the children's command lines.
            command = [*NEW_INTERPRETER, sys.executable, "-P", __file__, " " * _COMMAND_LINE_BYTES]
            self._process = subprocess.Popen(command, stdin=theirs, env=self._environ)

    def stop(self):
        if self._process:
            self._channel.close()
            self._process.wait()


def _serve():
    """Imports the code, and then forks a process for each request on standard input."""
    gc.disable()
    _load_code()
    gc.freeze()  # or the collector would make each child copy every page
    gc.enable()
    channel = socket.socket(fileno=os.dup(0))
    while True:
        request, sources, _, _ = socket.recv_fds(channel, 2**20, 64)
        if not request:
            os._exit(0)
        launch = Launch(*pickle.loads(request))
        launch.descriptors.update(zip(launch.descriptors, sources, strict=True))
        channel.send(_fork(launch, orphaned=True))
        for source in sources:
            os.close(source)


def _load_code():
    """Does once what each process would otherwise do at its start or on first use."""
    package = importlib.import_module("gpuwarden")
    for module in pkgutil.walk_packages(package.__path__, "gpuwarden."):
        # Every fork would carry the library of `top`, which few need.
        if not module.name.endswith(("__main__", ".smi", ".top_app")):
            importlib.import_module(module.name)
    for library in _LATE_IMPORTS:
        importlib.import_module(library)
    structs = [msgspec.Struct]
    for struct in structs:
        structs += struct.__subclasses__()
        # A class keeps what its first decoder learns from the annotations. Not all can be decoded.
        with contextlib.suppress(TypeError, NameError):
            msgspec.json.Decoder(struct)


def _fork(launch, *, orphaned=False):
    """Returns the child's pid as digits, once the child holds only its own descriptors."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        with open(reader, "rb") as pipe:  # noqa: PTH123
            pid = pipe.read()
        if orphaned:
            os.waitpid(child, 0)
        return pid
    try:
        gc.freeze()  # the parent's garbage would close descriptors whose numbers are reused here
        parent = os.getpid()
        if orphaned and os.fork():
            os._exit(0)
        while os.getppid() == parent:
            time.sleep(0.001)
        os.write(writer, b"%d" % os.getpid())
        _become(launch)
        os._exit(_run(launch.args))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _become(launch):
    """Does to this process what exec and the start of an interpreter would do."""
    if launch.new_session:
        os.setsid()
    os.chdir(launch.cwd)
    os.environ.clear()
    os.environ.update(launch.environ)
    sys.path += [each for each in _TOOL_FOLDERS if each == launch.environ.get("PYTHONPATH")]
    _set_command_line(launch.args)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _keep_only(launch.descriptors)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        _inherited_streams.append(inherited := getattr(sys, name))
        setattr(sys, name, _reopened(number, like=inherited))
    atexit._clear()
    # A command forks its own workers, since they must be its children.
    _patch_popen(lambda child: int(_fork(child)))


def _set_command_line(args):
    """Overwrites what /proc shows, by which the agent tells its workers from other processes."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    ctypes.memmove(start, b"\0".join(map(os.fsencode, args)).ljust(end - start, b"\0"), end - start)
    Path("/proc/self/comm").write_text(Path(args[0]).name)


def _keep_only(descriptors):
    free = max(descriptors) + 1
    copies = {n: fcntl.fcntl(source, fcntl.F_DUPFD, free) for n, source in descriptors.items()}
    for number, copy in copies.items():
        os.dup2(copy, number)
    for number in set(map(int, os.listdir("/proc/self/fd"))) - set(descriptors):  # noqa: PTH208
        with contextlib.suppress(OSError):  # the listing's own
            os.close(number)


def _reopened(number, like):
    is_unbuffered = number > 0 and like.write_through
    file = open(number, "wb" if number else "rb", 0 if is_unbuffered else -1, closefd=False)  # noqa: SIM115
    by_line = number == 2 or file.isatty()
    return io.TextIOWrapper(file, like.encoding, like.errors, "\n", by_line, is_unbuffered)


def _run(args):
    """Runs the program, and returns its exit status once it has ended as an interpreter would."""
    sys.orig_argv, status = args, 0
    try:
        if args[1:3] == ["-P", "-m"]:
            sys.argv = args[3:]
            runpy.run_module(args[3], run_name="__main__")
        else:
            sys.argv = args if args[0] == _COMMAND else args[2:]
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        status = ending.code or 0
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    threading._shutdown()  # it waits for every thread that is no daemon
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    _serve()
