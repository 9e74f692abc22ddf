"""dcgm-exporter's job-mapping folder."""

import asyncio
import gc
import os
import threading

import pytest

from gpuwarden.base.threads import ReusedThread
from rigs.agent import wait_for
from rigs.scheduled import unresolved
from rigs.slurm import allocated, jobs, record


@pytest.fixture
def folder(hpc):
    (hpc.folder / "jobs").mkdir()
    return hpc.folder / "jobs"


def scrape_with(hpc, folder, **options):
    hpc.start(**{"hpc_job_mapping_dir": folder, "slurm": "off"} | options)
    return hpc.cycle()


def test_files_by_index_instance_and_uuid(hpc, folder):
    first, second = (hpc.add_slice(3, "3g.40gb", start) for start in (0, 4))
    by_uuid = next(each["uuid"] for each in hpc.gpu(3)["slices"] if each["gi"] == second)
    files = {"0": "a", hpc.gpu(0)["uuid"]: "a", hpc.gpu(1)["uuid"]: "b", f"3.{first}": "c"}
    for name, job in (files | {by_uuid: "d", "7": "e", "notes": "f", "2": ""}).items():
        (folder / name).write_text(job + "\n")
    hpc.slurm.process(100, "0::/pbs_jobs.service/jobid/a")
    hpc.machine.load("0", 0.5, pid=100)
    scrape = scrape_with(hpc, folder)
    expected = [("a", "0"), ("b", "1"), ("c", f"3.{first}"), ("d", f"3.{second}")]
    assert (jobs(scrape, "job_files"), jobs(scrape, "process")) == (expected, [])
    assert (allocated(scrape), unresolved(scrape)) == ([1, 1, 0, None], {"not_found": 1})
    (folder / "0").unlink()
    (folder / hpc.gpu(0)["uuid"]).write_text("")
    assert allocated(hpc.cycle())[0] == 0


def test_odd_lines_do_no_harm(hpc, folder, promtool):
    odd = b'\xef\xbb\xbf1.pbs\r\n\n  \n1.pbs\n 1.pbs \na"b\\c}\n\xff\xfe\n\x1b[2J\n' + b"x" * 257
    (folder / "0").write_bytes(odd)
    (folder / "1").write_text("".join(f"{number}\n" for number in range(64)))
    os.mkfifo(folder / "2")
    (folder / "3").mkdir()
    scrape = scrape_with(hpc, folder, owner_labels=True)
    promtool(scrape.text)
    found = scrape.find("DCGM_FI_DEV_GPU_TEMP", gpu=0)
    assert [each.labels["hpc_job"] for each in found] == ["1.pbs", 'a"b\\c}']
    assert scrape.value("gpuwarden_owner_share_ratio", job_id="1.pbs") == 0.5
    assert len(scrape.find("gpuwarden_owner_info", gpu=1)) == 64


def test_a_file_without_a_usable_line_is_not_free(hpc, folder):
    (folder / "0").write_text("123\tname\n")
    (folder / "1").write_text(" \n\n")
    scrape = scrape_with(hpc, folder)
    assert (allocated(scrape), unresolved(scrape)) == ([None, 0, 0, 0], {"unknown_name": 1})


def test_a_link_is_not_followed(hpc, folder, caplog):
    (hpc.folder / "secret").write_text("password\n")
    (folder / "0").symlink_to(hpc.folder / "secret")
    (folder / "1").write_text("a\n")
    scrape = scrape_with(hpc, folder)
    assert (jobs(scrape, "job_files"), allocated(scrape)) == ([("a", "1")], [None, 1, None, None])
    assert "it is a link" in caplog.text


def test_a_missing_folder_is_an_outage(hpc, folder):
    folder.rmdir()
    scrape = scrape_with(hpc, folder)
    assert scrape.value("gpuwarden_source_up", source="job_files") == 0
    assert allocated(scrape) == [None] * 4
    folder.mkdir()
    assert allocated(hpc.cycle()) == [0] * 4


def test_a_job_that_slurm_names_too_is_there_once(hpc, folder):
    hpc.slurm.start(1, record(1, "gpu:1(IDX:1)"))
    (folder / "0").write_text("1\n")
    scrape = scrape_with(hpc, folder, slurm="auto", owner_labels=True)
    assert (jobs(scrape), jobs(scrape, "job_files")) == ([("1", "0")], [])


def test_the_running_agent_follows_the_folder(hpc, folder, serve):
    agent = serve("--hpc-job-mapping-dir", folder)
    agent.until(lambda scrape: allocated(scrape) == [0] * 4)
    (folder / "2").write_text("a\n")
    agent.until(lambda scrape: jobs(scrape, "job_files") == [("a", "2")])


def test_one_thread_does_all_the_reading_and_ends_with_its_user():
    reused = ReusedThread()
    (thread,) = {asyncio.run(reused.run(threading.current_thread)) for _ in range(3)}
    with pytest.raises(ZeroDivisionError):
        asyncio.run(reused.run(lambda: 1 / 0))
    assert thread.is_alive()
    del reused
    gc.collect()
    wait_for(lambda: not thread.is_alive())
