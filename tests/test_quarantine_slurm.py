"""The drain, the limit and the reboot in states and races that the real rig cannot produce."""

import asyncio
import random
from dataclasses import dataclass, field

import pytest

from gpuwarden.base.errors import ActionError
from gpuwarden.base.programs import ProgramOutput
from gpuwarden.integrations.slurm import limiter
from gpuwarden.integrations.slurm.fence import UNTIL_REBOOT, Drain
from gpuwarden.integrations.slurm.limiter import DrainLimiter
from gpuwarden.integrations.slurm.nodes import Nodes
from gpuwarden.integrations.slurm.programs import MissingProgramError
from gpuwarden.integrations.slurm.reasons import REBOOT_NOTE
from gpuwarden.integrations.slurm.rebooter import SlurmRebooter
from gpuwarden.model.fencing import QUARANTINE, Limit, Scope
from gpuwarden.repair.fences import Applied, NoRightsError, RebootRefusedError

SCOPE = Scope(is_whole_node=True, reason="quarantine: GPU 0 has xid_79")
OURS = f"gpuwarden: {SCOPE.reason}"
run = asyncio.run


@dataclass
class Record:
    states: set = field(default_factory=lambda: {"MIXED"})
    reason: str = ""
    second: int = 0
    gres: str = "shard:8,gpu:h100:4(S:0-1)"


class Controller:
    """Stands in for Slurm's programs. Calls that run at once take effect in a random order."""

    def __init__(self, size=1, seed=0):
        self.nodes = {f"n{number}": Record() for number in range(size)}
        self.calls, self.history, self.missing = [], [], set()
        self.now, self.longest_reason = 0, None
        # Given a call, it returns what that prints as its error.
        self.failure = lambda call: None
        self._random = random.Random(seed)

    def drain(self, name="n0"):
        return Drain(Nodes(self, lambda: name), lambda: self.now)

    def set(self, state, reason="", name="n0", second=0):
        self.nodes[name] = Record(set(state.split("+")), reason, second)

    def shown(self, name="n0"):
        return "+".join(sorted(self.nodes[name].states)), self.nodes[name].reason

    def drained(self):
        return {name for name, node in self.nodes.items() if "DRAIN" in node.states}

    def count(self, word):
        return sum(word in call for call in self.calls)

    async def run(self, program, *arguments):
        if program in self.missing:
            raise MissingProgramError(f"cannot run {program}")
        for _ in range(self._random.randrange(20)):
            await asyncio.sleep(0)
        self.calls.append(call := " ".join((program, *arguments)))
        if said := self.failure(call):
            return ProgramOutput(1, "", said)
        text = self._answer(program, [each for each in arguments if each[0] != "-"], arguments[-1])
        self.history.append(self.shown())
        return ProgramOutput(0, text or "", "")

    def _answer(self, program, words, last):
        values = dict(each.split("=", 1) for each in words if "=" in each)
        if program == "sinfo":
            state, reason = self.shown(last.partition("=")[2])
            return f"{state.lower()}|{reason or 'none'}\n"
        if words[0] == "show":
            return "".join(map(self._record, words[2:] or self.nodes))
        node = self.nodes[values.get("NodeName", last)]
        if "Reason" in values:
            node.reason, node.second = values["Reason"].strip('"')[: self.longest_reason], self.now
        added, removed = {
            "reboot": ({"REBOOT_REQUESTED"}, set()),
            "cancel_reboot": (set(), {"REBOOT_REQUESTED", "DRAIN"}),
            "update": (set(), set()),
            "DRAIN": ({"DRAIN"}, {"FAIL"}),
            "FAIL": ({"FAIL"}, {"DRAIN"}),
            "UNDRAIN": (set(), {"DRAIN"}),
            "RESUME": ({"IDLE"}, {"DRAIN", "DOWN", "FAIL", "REBOOT_REQUESTED"}),
        }[values.get("State", words[0])]
        node.states = (node.states | added) - removed
        if words[0] == "cancel_reboot" or node.states.isdisjoint(("DRAIN", "DOWN", "FAIL")):
            node.reason = ""
        return ""

    def _record(self, name):
        node = self.nodes[name]
        signature = f"[root@2026-01-01T00:00:{node.second % 60:02}]"
        reason = f"   Reason={node.reason} {signature}\n" if node.reason else ""
        state = self.shown(name)[0]
        return f"NodeName={name} Arch=x\n   Gres={node.gres}\n   State={state} Weight=1\n{reason}\n"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(limiter, "LOOK_PAUSE", 0)


@pytest.fixture
def slurm():
    return Controller(10)


@pytest.mark.parametrize("missing", [set(), {"sinfo"}])
@pytest.mark.parametrize(
    ("state", "reason", "applied"),
    [
        ("MIXED", "", Applied.NEW),
        ("MIXED+POWER_DOWN", "", Applied.NEW),
        ("CLOUD+IDLE+POWERED_DOWN", "", Applied.NEW),
        ("DOWN", "Not responding", Applied.FOREIGN),
        ("FAIL+MIXED", "fans", Applied.FOREIGN),
        ("DRAIN+IDLE", "see gpuwarden: x", Applied.FOREIGN),
        ("DRAIN+MIXED+REBOOT_REQUESTED", "Reboot ASAP", Applied.FOREIGN),
    ],
)
def test_a_node_is_drained_unless_it_takes_no_jobs_anyway(slurm, missing, state, reason, applied):
    slurm.missing, drain = missing, slurm.drain()
    slurm.set(state, reason)
    assert run(drain.apply(SCOPE)) is applied
    assert run(drain.find()) == (SCOPE.reason if applied is Applied.NEW else None)
    run(drain.lift())
    assert slurm.shown() == (state, reason)
    assert slurm.count("update") == 2 * (applied is Applied.NEW)


@pytest.mark.parametrize(
    ("state", "notes", "after"),
    [
        ("DOWN+DRAIN", "Not responding", ("DOWN", "Not responding")),
        ("DOWN", "reboot issued : reboot complete", ("DOWN", "reboot issued : reboot complete")),
        ("DOWN", "reboot issued : reboot timed out", ("DOWN", "reboot issued : reboot timed out")),
        ("DOWN+DRAIN", f"{REBOOT_NOTE} : reboot issued : reboot timed out", ("IDLE", "")),
        ("DRAIN+IDLE", f"{REBOOT_NOTE} : reboot issued", ("IDLE", "")),
        ("FAIL+IDLE", REBOOT_NOTE, ("IDLE", "")),
    ],
)
def test_lifting_leaves_only_what_slurm_has_done(slurm, state, notes, after):
    slurm.set(state, f"{OURS} : {notes}")
    run(slurm.drain().lift())
    assert slurm.shown() == after


def test_slurms_notes_stay_while_the_node_is_down(slurm):
    slurm.set("DOWN", reason := f"{OURS} : reboot timed out")
    drain = slurm.drain()
    assert [run(drain.apply(SCOPE)) for _ in range(2)] == [Applied.NEW, Applied.STANDING]
    assert (slurm.shown(), slurm.count("update")) == (("DOWN+DRAIN", reason), 1)
    slurm.set("DRAIN+IDLE", reason)
    run(drain.apply(SCOPE))
    assert slurm.shown() == ("DRAIN+IDLE", OURS)


def test_an_invalid_registration_is_named_and_nothing_is_written(slurm):
    slurm.set("DRAIN+IDLE+INVALID_REG", OURS)
    with pytest.raises(ActionError, match="too few resources"):
        run(slurm.drain().lift())
    assert not slurm.count("update")


@pytest.mark.parametrize(
    ("reason", "longest", "writes"),
    [(SCOPE.reason, 20, 2), (QUARANTINE, None, 1), ('a  "b" :  : c\nd : "', None, 1)],
)
def test_an_altered_reason_is_not_written_again_and_again(slurm, reason, longest, writes):
    slurm.longest_reason, drain = longest, slurm.drain()
    for _ in range(5):
        run(drain.apply(Scope(is_whole_node=True, reason=reason)))
    assert slurm.count("update") == writes


def test_a_partial_scope_keeps_the_reason(slurm):
    slurm.set("DRAIN+IDLE", OURS)
    run(slurm.drain().apply(Scope(is_whole_node=True, reason="reset of GPU 1", is_partial=True)))
    assert slurm.shown()[1] == OURS


@pytest.mark.parametrize("seed", range(30))
def test_of_nodes_that_fail_at_once_no_more_than_the_limit_get_a_place(seed):
    slurm = Controller(30, seed)
    # It has its place, and ranks last.
    slurm.set("DRAIN+IDLE", "gpuwarden: automatic reset of GPU 0", "n29", second=59)
    limiters = {name: DrainLimiter(slurm.drain(name)) for name in slurm.nodes}

    async def ask_all():
        answers = await asyncio.gather(*(e.hold(Limit(10, True), SCOPE) for e in limiters.values()))
        return {name for name, answer in zip(limiters, answers, strict=True) if answer is None}

    admitted = {"n29"}
    for _ in range(6):
        before, admitted = admitted, run(ask_all())
        assert before <= admitted == slurm.drained()
        assert len(admitted) <= 3
        slurm.now += 60
    assert len(admitted) == 3


def test_only_automatic_drains_count_and_only_gpu_nodes(slurm):
    slurm.set("DRAIN+IDLE", "gpuwarden: reset of GPU 0", "n1")
    slurm.set("DRAIN+IDLE", "fans", "n2")
    slurm.set("DOWN+DRAIN", "gpuwarden: quarantine: : reboot issued", "n3")
    assert run(DrainLimiter(slurm.drain()).hold(Limit(20, True), SCOPE)) is None
    slurm.nodes["n9"].gres = "gpufs:1"
    refusal = run(DrainLimiter(slurm.drain("n4")).hold(Limit(30, True), SCOPE))
    assert refusal == "2 may be drained, and Slurm lists n0, n3"


def test_a_place_is_cheap_to_keep_and_its_drain_is_new_once(slurm):
    drain = slurm.drain()
    assert run(DrainLimiter(drain).hold(Limit(1), SCOPE)) is None
    assert [run(drain.apply(SCOPE)) for _ in range(2)] == [Applied.NEW, Applied.STANDING]
    slurm.set("DRAIN+IDLE", OURS, "n1")
    slurm.calls.clear()
    assert run(DrainLimiter(slurm.drain()).hold(Limit(1), SCOPE)) is None
    assert (len(slurm.calls), slurm.count("sinfo")) == (1, 1)


def test_a_node_that_is_held_back_seldom_asks():
    slurm = Controller(1000)
    slurm.set("DRAIN+IDLE", OURS, "n1")
    held = DrainLimiter(drain := slurm.drain())
    for slurm.now in range(0, 245, 5):
        assert run(held.hold(Limit(1), SCOPE))
        assert run(drain.find()) is None
        run(drain.lift())
    assert len(slurm.calls) == 2
    slurm.set("IDLE", "", "n1")
    slurm.now = 500
    assert run(held.hold(Limit(1), SCOPE)) is None


def test_under_an_operators_drain_it_needs_no_place_until_that_is_lifted(slurm):
    slurm.set("DRAIN+IDLE", OURS, "n1")
    slurm.set("DRAIN+IDLE", "fans")
    held = DrainLimiter(drain := slurm.drain())
    assert run(held.hold(Limit(1), SCOPE)) is None
    slurm.set("IDLE")
    run(drain.apply(SCOPE))
    assert run(held.hold(Limit(1), SCOPE))
    assert run(drain.find()) is None


def test_backing_out_keeps_the_drain_of_a_requested_repair(slurm):
    slurm.set("DRAIN+IDLE", reason := "gpuwarden: reset of GPU 1")
    slurm.now = 9
    slurm.failure = lambda call: "update" in call and slurm.set("DRAIN+IDLE", OURS, "n1")
    assert run(DrainLimiter(slurm.drain()).hold(Limit(1), SCOPE))
    assert slurm.shown() == ("DRAIN+IDLE", reason)
    assert all("DRAIN" in state for state, _ in slurm.history)


def test_a_drain_that_could_not_be_counted_is_no_place(slurm):
    slurm.failure = lambda call: slurm.drained() and "Unable to contact slurm controller"
    held = DrainLimiter(drain := slurm.drain())
    with pytest.raises(ActionError, match="scontrol ping") as caught:
        run(held.hold(Limit(1), SCOPE))
    assert not isinstance(caught.value, NoRightsError)
    slurm.failure, slurm.now = lambda call: None, 20
    slurm.set("DRAIN+IDLE", OURS, "n1")
    assert run(drain.find()) is None
    assert run(held.hold(Limit(1), SCOPE))


def test_without_the_programs_there_are_no_rights_and_without_slurm_no_limit(slurm):
    slurm.missing = {"sinfo", "scontrol"}
    with pytest.raises(NoRightsError):
        run(DrainLimiter(slurm.drain()).hold(Limit(1), SCOPE))
    assert run(DrainLimiter(slurm.drain(None)).hold(Limit(1), SCOPE)) is None


@pytest.mark.parametrize(("state", "reason"), [("DRAIN+MIXED", OURS), ("FAIL+MIXED", "fans")])
def test_the_node_is_never_open_while_a_reboot_is_withdrawn(slurm, state, reason):
    slurm.set(state, reason)
    rebooter = SlurmRebooter(slurm.drain())
    run(rebooter.request("a fault"))
    run(rebooter.withdraw())
    assert slurm.shown() == (state, reason)
    assert all("DRAIN" in each or "FAIL" in each for each, _ in slurm.history)


def test_a_withdrawal_that_was_cut_short_is_finished(slurm):
    slurm.set("DRAIN+MIXED", "fans")
    rebooter = SlurmRebooter(slurm.drain())
    run(rebooter.request("a fault"))
    slurm.failure = lambda call: "State=DRAIN" in call and "Socket timed out"
    with pytest.raises(ActionError):
        run(rebooter.withdraw())
    slurm.failure = lambda call: None
    run(rebooter.withdraw())
    assert slurm.shown() == ("DRAIN+MIXED", "fans")


def test_lifting_leaves_the_agents_own_reboot_to_be_withdrawn(slurm):
    slurm.set("DRAIN+MIXED", OURS)
    run(SlurmRebooter(slurm.drain()).request("a fault"))
    drain = slurm.drain()
    run(drain.lift())
    assert slurm.shown()[1] == f"gpuwarden: {UNTIL_REBOOT} : {REBOOT_NOTE}"
    run(SlurmRebooter(drain).withdraw())
    run(drain.lift())
    assert slurm.shown() == ("MIXED", "")


@pytest.mark.parametrize(("state", "said"), [("DOWN", "is down"), ("MIXED", "just resumed")])
def test_no_reboot_is_asked_for_that_would_undo_an_operators_choice(slurm, state, said):
    slurm.set(state, "fans")
    with pytest.raises(RebootRefusedError, match=said):
        run(SlurmRebooter(slurm.drain()).request("a fault"))
    assert not slurm.count("reboot")


@pytest.mark.parametrize(
    ("word", "said", "is_certain"),
    [
        ("sinfo", "Unable to contact slurm controller", True),
        ("scontrol reboot", "Access/permission denied", True),
        ("scontrol reboot", "RebootProgram isn't defined", True),
        ("scontrol reboot", "Socket timed out on send/recv operation", False),
    ],
)
def test_a_refused_reboot_is_told_from_one_that_may_take_effect(slurm, word, said, is_certain):
    slurm.set("DRAIN+MIXED", OURS)
    slurm.failure = lambda call: word in call and said
    with pytest.raises(ActionError) as caught:
        run(SlurmRebooter(slurm.drain()).request("a fault"))
    assert isinstance(caught.value, RebootRefusedError) is is_certain
