"""nvidia-smi, the site's programs, and the node's processes. A program outlives the agent."""

import sys
from pathlib import Path

from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model.owners import Origin

CLIENT = "nv-hostengine"
VERIFY, REBOOT, HOOKS = Path("/site/verify"), Path("/site/reboot"), Path("/site/hooks")
# The product checks that it is executable. It is never run.
FENCE = Path(sys.executable)
_VERIFY_STATUS = {"passes": 0, "fails": 1, "cannot run": 127}


class Programs:
    def __init__(self, world):
        self._world = world
        self.verify_mood = self.smi_mood = None
        self.reboot()

    def reboot(self):
        self.is_client_running = bool(self._world.options.client)

    def list_processes(self, *_):
        world = self._world
        found = [
            NamedProcess(job.number, "train", frozenset([job.card.index]), Origin(job="job"))
            for job in world.scheduler.jobs
            if job.has_process and job.has_arrived
        ]
        if self.is_client_running:
            origin = Origin("uid" if world.options.client == "pod" else "")
            found.append(NamedProcess(1, CLIENT, frozenset((0, 1)), origin))
        return found

    async def run(self, command, environ, timeout, inherited=()):
        world, disk = self._world, self._world.disk
        world.require_life()
        if command[0] == FENCE:
            return await world.scheduler.run_fence_program(command[1], environ)
        named = environ.get("GPUWARDEN_GPUS", str(command[-1]))
        cards = [each for each in world.cards if each.gpu.uuid in named]
        agent, boot, result = world.agent, world.boot, world.loop.create_future()
        seconds, work = self._begin(command, cards)

        def end():
            if world.boot == boot:
                for name in inherited:
                    disk.inherited.remove(name)
                is_heard = agent is world.agent and not result.done()
                outcome = work(is_heard)
                if is_heard:
                    result.set_result(outcome)

        disk.inherited += inherited
        world.loop.call_later(min(seconds, timeout), end)
        outcome = await result
        if "--gpu-reset" in command and outcome == (0, ""):
            world.truth.reset_is_heard(cards[0])
        if outcome is None:
            raise TimeoutError
        return outcome

    def _begin(self, command, cards):
        """Return how long the program takes, and what it does at its end."""
        world, uniform = self._world, self._world.rng.uniform
        if command[0] == VERIFY:
            return uniform(0.5, 20), lambda is_heard: self._verify(cards[0], is_heard)
        if command[0] == REBOOT:
            world.rules.reboot_is_asked(waits_for_jobs=False)
            world.later(0.2, 1, world.reboot)
            return 0.1, lambda _: (0, "")
        if command[0] == HOOKS / CLIENT:
            for card in cards:
                world.truth.is_touched(card)
            return uniform(0.05, 0.5), lambda _: self._hook(command[1])
        for card in cards:
            world.rules.reset_begins(card)
        return uniform(0.5, 4), lambda _: self._reset(cards)

    def _hook(self, verb):
        self._world.note(f"hook: {verb}")
        self.is_client_running = verb == "start"
        return 0, ""

    def _verify(self, card, is_heard):
        mood, self.verify_mood = self.verify_mood or "passes", None
        self._world.note(f"verify {mood}", f"GPU {card.index}")
        if is_heard:
            self._world.truth.verified(card, mood)
        return (_VERIFY_STATUS[mood], mood) if mood in _VERIFY_STATUS else None

    def _reset(self, cards):
        world, (card,) = self._world, cards
        mood, self.smi_mood = self.smi_mood, None
        is_open = self.is_client_running or (world.agent and world.agent.has_driver_open)
        if mood == "refuses" or is_open or not world.scheduler.end_jobs_unless_busy(card, None):
            world.note("nvidia-smi refuses", f"GPU {card.index}")
            return 255, "in use by another client"
        world.note("reset" if mood is None else "reset without an answer", f"GPU {card.index}")
        card.wipe(fabric_at=world.now + world.rng.uniform(0, 8))
        world.loop.call_at(card.fabric_at, world.node_changed)
        world.truth.was_reset(card)
        return (0, "") if mood is None else None
