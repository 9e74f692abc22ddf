"""Slurm's source through its own faults, and through files that hang."""

import asyncio
import contextlib
import errno
import threading
from pathlib import Path

import pytest

from gpuwarden.integrations.slurm import local_jobs, source
from gpuwarden.integrations.slurm.cgroups import Cgroups
from gpuwarden.integrations.slurm.configuration import Configuration
from rigs.agent import TIMEOUT, until
from rigs.settings import context_of, slurm_of
from rigs.slurm import allocated, jobs, mapped, record


@pytest.fixture
def stall(monkeypatch):
    """Makes a function hang until `stall.end()`. `stall.calls` has those that hang."""

    class Stall:
        def __init__(self):
            self.calls, self._over = [], threading.Event()

        def __call__(self, owner, name, when=lambda *_: True):
            real = getattr(owner, name)

            def hanging(*args, **more):
                if when(*args) and not self._over.is_set():
                    self.calls.append(threading.current_thread())
                    assert self._over.wait(TIMEOUT)
                return real(*args, **more)

            monkeypatch.setattr(owner, name, hanging)

        def end(self):
            self._over.set()
            for thread in self.calls:
                thread.join()

    for module, name in (
        (local_jobs, "SEARCH_TIMEOUT"),
        (source, "FILES_TIMEOUT"),
        (source, "PROCESS_TIMEOUT"),
    ):
        monkeypatch.setattr(module, name, 0.5)
    yield (made := Stall())
    made.end()


def test_cgroups_that_hang_take_the_source_down_and_cost_one_thread(hpc, stall):
    assert mapped(hpc, 1) == ["2"]
    stall(Cgroups, "jobs")
    hpc.now += source.LIST_KEPT_FOR
    scrape = hpc.cycle(2)
    assert (scrape.source_up("slurm"), jobs(scrape), allocated(scrape)) == (0, [], [None] * 4)
    assert len(stall.calls) == 1
    stall.end()
    assert (jobs(hpc.cycle()), hpc.scrape().source_up("slurm")) == ([("1", "2")], 1)


def test_a_search_that_hangs_does_not_make_this_a_slurm_node(hpc, stall):
    stall(Cgroups, "jobs")
    hpc.start(slurm_bin=None)
    assert hpc.cycle().source_up("slurm") is None
    assert len(stall.calls) == 1


def test_while_the_configuration_hangs_the_last_one_is_used(hpc, stall, caplog):
    assert mapped(hpc, 1) == ["2"]
    stall(Configuration, "is_outdated")
    hpc.slurm.gres(f"Name=gpu File={hpc.file(3)}", "gpu:1")
    assert [jobs(hpc.cycle()) for _ in range(3)] == [[("1", "2")]] * 3
    assert (len(stall.calls), caplog.text.count("cannot read Slurm's files")) == (1, 1)
    stall.end()
    assert jobs(hpc.cycle()) == [("1", "3")]


def test_a_stuck_process_hides_no_other_jobs_environment(hpc, stall):
    hpc.slurm.controller("down")
    for job in (1, 2):
        hpc.slurm.start(job)
        hpc.slurm.join(job, 100 * job, SLURM_JOB_GPUS=job)
    stall(local_jobs, "read_process_facts", when=lambda _, name, __: name == "1")
    hpc.start()
    assert [jobs(hpc.cycle(), "slurm_environ") for _ in range(2)] == [[("2", "3")]] * 2
    assert len(stall.calls) == 1


def test_a_file_that_could_not_be_opened_for_a_moment_is_read_again(hpc, monkeypatch):
    real = Path.open

    def short_of_descriptors(path, *args, **more):
        if path.name == "gres.conf":
            raise OSError(errno.EMFILE, "Too many open files")
        return real(path, *args, **more)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", short_of_descriptors)
        assert mapped(hpc, 1) == [None]
    assert jobs(hpc.cycle()) == [("1", "2")]


@pytest.mark.parametrize("step", ["list_jobs", "ask_controller"])
def test_after_an_exception_no_job_is_listed_until_it_runs_again(hpc, monkeypatch, step):
    hpc.slurm.start(1, record(1, "gpu:1(IDX:0)"))
    hpc.start()
    slurm = source.SlurmSource(slurm_of(hpc.settings), context_of(hpc.agent.tasks))

    def known():
        state = slurm.state()
        return [job.name for job in state.jobs if job.allocation] if state else []

    async def fail():
        raise RuntimeError("made up")

    async def scenario():
        running = asyncio.create_task(slurm.run())
        await until(known)
        with monkeypatch.context() as patch:
            patch.setattr(slurm, step, fail)
            hpc.slurm.start(2, record(2, "gpu:1(IDX:1)"))
            with pytest.raises(ExceptionGroup):
                await running
        state = slurm.state()
        assert (state.jobs, state.listed, state.shows_every_job) == ((), False, False)
        assert not slurm.statuses()[0].up

        hpc.slurm.end(1)
        running = asyncio.create_task(slurm.run())
        await until(lambda: known() == ["2"])
        assert slurm.statuses()[0].up
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running

    asyncio.run(scenario())
