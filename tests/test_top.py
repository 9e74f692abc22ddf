"""`gpuwarden top`, on a pseudo-terminal with a terminal emulator."""

import re
import shutil
import signal
import subprocess
import sys

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from gpuwarden.cli.driver_turns import turn_to_read
from gpuwarden.cli.top_feed import ScreenData
from gpuwarden.cli.top_screen import Screen, ScreenPage
from gpuwarden.model.processes import ProcessList, ProcessStatus
from gpuwarden.model.status import MissingGpuStatus
from gpuwarden.sim import SimError
from rigs.agent import TIMEOUT, environment, wait_for
from rigs.scheduled import plugin
from rigs.terminal import Terminal

HOSTILE = "\x1b]0;x\x07\x9b2J\u202e[red]<b>\"'漢"
ESCAPED = re.escape("\\x1b]0;x\\x07\\x9b2J\\u202e[red]<b>\"'")
COLOUR = re.compile(rb"\x1b\[(?:[0-9]+;)*(?:[349][0-8]|10[0-7])(?:;[0-9]+)*m")


@pytest.fixture
def work(repair_node):
    """Starts a process with this command line, which uses a device."""
    started = []

    def start(device, command, gib):
        cat = subprocess.Popen([command], executable=shutil.which("cat"), stdin=subprocess.PIPE)
        started.append(cat)
        repair_node.machine.load(device, 0.25, pid=cat.pid, memory=gib * 2**30)
        return cat.pid

    yield start
    for cat in started:
        cat.communicate(timeout=TIMEOUT)


def top(node, *args, **variables):
    return Terminal("top", *args, **node.variables | variables)


def drawn(node, screen, size=(80, 24), processes=()):
    reading = ScreenData(node.agent.status(with_history=True), ProcessList(processes=processes))
    return [each.plain for each in screen.lines(reading, size[0], size[1] - 1)]


def test_a_full_node_fits_80x24_and_each_slice_can_be_reached(repair_node, work):
    machine = repair_node.machine
    machine.create("h100*8")
    for gpu in range(8):
        for start in range(7):
            machine.add_slice(str(gpu), "1g.10gb", start)
    pid = work("7:6", "train", 2)
    repair_node.serve(GPUWARDEN_INTERVAL="1s")
    with top(repair_node) as terminal:
        terminal.until("8 of 8 healthy")
        machine.fault("7", "xid=48")
        terminal.until(
            r"\A\S+  GPU 7 unhealthy",
            *(rf"^{gpu} H100 80GB HBM3 .*/700 .* healthy" for gpu in range(7)),
            r"^7 H100 .* unhealthy",
            *(rf"^{name} .* 0-" for name in ("activity", "memory", "power")),
            rf"^7\.13 +{pid} .* 2\.0 GiB .* train$",
            r"^! GPU 7: xid_48",
            r"To do: run 'gpuwarden reset 7'",
            "q quit",
        )
        terminal.press("2\x1b[F")
        terminal.until(r"^  7\.13 1g\.10gb +25% +2\.0/9\.8", "^GPU 7 slice 13", "^MIG-", "64 of 64")
        terminal.resize(130, 80)
        terminal.until(r"^  0\.7 +1g\.10gb", r"^  7\.13 .*25%", without="of 64")
        terminal.resize(20, 4)
        terminal.until(r"\A.*\n.*\n.*\nq quit")
        terminal.resize(80, 24)
        terminal.press("4")
        terminal.until("XID 48: ", without="^activity")


def test_processes_are_sorted_and_filtered_and_names_stay_text(repair_node, work, kubelet_pods):
    repair_node.machine.create("h100*2")
    kubelet_pods.give(HOSTILE, plugin(repair_node.gpu(0)["uuid"]))
    for device, command, gib in (("0", "bbb", 1), ("0", HOSTILE, 2), ("1", "aaa quiet", 3)):
        work(device, command, gib)
    repair_node.serve("--node-name", HOSTILE, "--kubelet-socket", kubelet_pods.socket)
    with top(repair_node) as terminal:
        terminal.press("2")
        terminal.until(r"\A\\x1b\]0;x", f"^Owner: pod ns/{ESCAPED}")
        terminal.press("3")
        terminal.until(r"aaa quiet\n.*\\x1b.*\n.*bbb$")
        terminal.press("j")
        terminal.until(f"^{ESCAPED}")
        terminal.press("r")
        terminal.until(r"bbb\n.*\\x1b.*\n.*aaa quiet$")
        terminal.press("sss")
        terminal.until(r"COMMAND[▲^]", r"\\x1b.*\n.*aaa quiet\n.*bbb$")
        terminal.press("/QUIET")
        terminal.until("^Filter: QUIET", "aaa quiet", without="bbb")
        terminal.press(b" \xff[x\r")
        terminal.until("No process matches", "q quit")
        terminal.press("\x1b")
        terminal.until("bbb", "aaa quiet")
        assert terminal.screen.title == ""
        assert not re.search("\x1b]|\x07|\x9b|\u202e", terminal.written.decode(errors="replace"))
        assert COLOUR.search(terminal.written)
        assert not re.search(rb"[34]8;[25];", terminal.written)


def test_values_go_with_the_agent_and_come_back(repair_node):
    agent = repair_node.serve()
    with top(repair_node) as terminal:
        terminal.until(" 50% ")
        agent.process.send_signal(signal.SIGSTOP)
        try:
            terminal.until("No values: the agent does not answer", without="healthy|%")
        finally:
            agent.process.send_signal(signal.SIGCONT)
        terminal.until(" 50% ", without="No values")
        agent.stop()
        terminal.until("No values: the agent has stopped", without="healthy|%")
        assert repair_node.machine.reset("0")
        repair_node.serve()
        terminal.until(" 50% ", without="No values|no agent")


def test_without_an_agent_it_blocks_no_reset_and_no_agent(repair_node):
    def is_reset():
        try:
            return repair_node.machine.reset("0")
        except SimError:
            return False

    with top(repair_node) as terminal:
        terminal.until("no agent", " 50% ")
        assert not (repair_node.folder / "state").exists()
        wait_for(is_reset)
        repair_node.machine.load("1:0", 0.75)
        terminal.until("no agent", " 75% ", r"^power .* 0-")
        done = repair_node.run("reset", "0", "--yes")
        assert done.returncode == 0, done.stdout + done.stderr
        repair_node.serve()
        terminal.until(" 75% ", without="no agent|No values")


def test_a_repair_waits_for_the_reading_that_is_under_way(repair_node):
    def is_refused():
        with turn_to_read(repair_node.machine.folder) as has_turn:
            return not has_turn

    hold = repair_node.folder / "hold"
    hold.touch()
    smi = repair_node.smi(before=f"while [ -e {hold} ]; do sleep 0.05; done")
    with turn_to_read(repair_node.machine.folder):
        reader = repair_node.client("reader")
        reset = repair_node.begin("reset", "0", "--yes", **smi)
        assert repair_node.run("status").returncode == 0  # by now, the reset would have failed
        reader.kill()
        reader.wait()
    wait_for(is_refused)
    with top(repair_node) as terminal:
        terminal.until("No values: another command has the GPUs")
        hold.unlink()
        assert reset.wait(TIMEOUT) == 0, reset.stdout.read()
        terminal.until("2 of 2 healthy", "no agent")


@pytest.mark.parametrize("way", ["q", "\x03", "/x\x03", signal.SIGTERM, signal.SIGINT, "hang up"])
def test_it_leaves_the_terminal_as_it_was(fast_node, way):
    fast_node.serve()
    with top(fast_node) as terminal:
        terminal.until("healthy")
        assert not terminal.is_restored()
        if way == "hang up":
            terminal.hang_up()
        elif isinstance(way, str):
            terminal.press(way)
        else:
            terminal.process.send_signal(way)
        assert terminal.exit_status() == 0
        assert way == "hang up" or terminal.is_restored()


def test_a_plain_terminal_gets_ascii_without_colour_and_few_bytes(fast_node):
    fast_node.serve()
    with top(fast_node, LC_ALL="C", NO_COLOR=1) as terminal:

        def bytes_for_next_second():
            clock = re.search(r"\d\d:\d\d:\d\d", terminal.until(" 50% ", r"^power .* 0-"))[0]
            sent = len(terminal.written)
            terminal.until(" 50% ", without=clock)
            return len(terminal.written) - sent

        wait_for(lambda: bytes_for_next_second() < 200)
        assert terminal.written.isascii()
        assert not COLOUR.search(terminal.written)


def test_it_says_what_it_needs(repair_node):
    done = repair_node.run("top")
    assert (done.returncode, done.stdout, "needs a terminal" in done.stderr) == (2, "", True)
    hidden = "import sys; sys.modules['prompt_toolkit'] = None"
    script = f"{hidden}; from gpuwarden.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "top"], env=environment(), capture_output=True, text=True
    )
    assert (done.returncode, "pip install '.[top]'" in done.stderr) == (2, True)


def test_the_history_has_the_past_and_its_gaps(node):
    node.machine.create("t4")
    node.start()
    for load in (0, 1):
        node.machine.load("0", load)
        node.cycle(4)
    node.now += 20
    node.machine.load("0", 0.5)
    node.cycle(2)
    (chart,) = (each for each in drawn(node, Screen()) if each.startswith("activity"))
    assert re.fullmatch(r"activity +▁+.?█+ {2,}.?▅+ 0-100% *", chart)


def test_a_gpu_of_which_only_slices_are_watched_has_their_history_and_is_not_called_ill(node):
    node.machine.create("h100")
    node.add_slice(0, "3g.40gb", 4)
    node.machine.load("0:4", 1)
    node.start(devices="i")
    node.cycle(4)
    lines = "\n".join(drawn(node, Screen()))
    assert lines.startswith("node  1 health unknown")
    assert re.search(r"last 5 min\nactivity .*█.*\nmemory .*GiB *\npower +n/a", lines)


def test_a_missing_gpu_is_explained_even_before_it_has_an_issue(two):
    missing = MissingGpuStatus("00000000:DB:00.0", None, None, None, ())
    status = replace(two.agent.status(with_history=True), missing_gpus=(missing,))
    lines = Screen().lines(ScreenData(status, ProcessList()), 120, 30)
    assert any("The kernel knows of this GPU" in each.plain for each in lines)


def test_the_chosen_process_stays_chosen_while_others_come(two):
    screen = Screen()
    screen.page = ScreenPage.PROCESSES
    processes = [ProcessStatus(pid=pid, gpu=0, memory_bytes=pid) for pid in range(1, 101)]
    drawn(two, screen, processes=processes)
    screen.move(40)
    for more in ((), (ProcessStatus(pid=500, gpu=1, memory_bytes=500),)):
        lines = drawn(two, screen, processes=(*processes, *more))
        assert [each.split(",")[0] for each in lines if each.startswith("PID")] == ["PID 60"]


@pytest.mark.parametrize("fault", ["none", "lost", "removed", "stall"])
def test_every_page_fits_every_size(node, fault):
    node.machine.create("h100,rtxpro6000,gb10,t4")
    node.add_slice(1, "1g.24gb+me.all", 0)
    node.start()
    node.cycle(2)
    if fault == "stall":
        node.now += 11
    else:
        node.machine.fault("1", fault)
        node.cycle(2)
    screen, processes = Screen(), [ProcessStatus(pid=1, gpu=0, command="漢" * 500)]
    for screen.page in ScreenPage:
        for size in ((1, 1), (9, 3), (40, 12), (80, 24), (200, 50)):
            screen.move(1)
            lines = drawn(node, screen, size, processes)
            assert len(lines) <= max(1, size[1] - 1)
            assert max(map(cell_len, lines)) <= size[0]
