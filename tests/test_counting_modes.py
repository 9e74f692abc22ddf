"""Which agents count usage, and the real worker's reading when a device changes hands."""

import pytest

from rigs.agent import run, wait_for

SECONDS = "gpuwarden_usage_gpu_seconds_total"
READ_AT = "gpuwarden_device_read_timestamp_seconds"


@pytest.fixture
def job_file(tmp_path, machine):
    machine.create("h100*2", dcgm=True)
    (tmp_path / "jobs").mkdir()
    return tmp_path / "jobs/0"


def stored(tmp_path):
    return [each.name for each in tmp_path.glob("state/usage*")]


def test_a_gpu_is_read_when_it_changes_hands_and_the_others_are_not(serve, machine, job_file):
    machine.load("0", 1)
    agent = serve("--hpc-job-mapping-dir", job_file.parent, "--interval", "1h", "--owner-totals")
    first = agent.until(lambda scrape: len(scrape.find(READ_AT)) > 1)
    job_file.write_text("7\n")
    held = agent.until(lambda scrape: scrape.find("gpuwarden_owner_info", job_id=7))
    job_file.unlink()
    ended = agent.until(lambda scrape: scrape.find("gpuwarden_owner_end_timestamp_seconds"))
    scrapes = first, held, ended
    assert [len({e.value(READ_AT, gpu=gpu, gi=None) for e in scrapes}) for gpu in (0, 1)] == [3, 1]
    seconds = ended.value("gpuwarden_owner_gpu_seconds_total", job_id=7)
    agent.until(lambda scrape: [each.value for each in scrape.find(SECONDS)] == [seconds])
    assert seconds > 0


@pytest.mark.parametrize("is_asked", [False, True])
def test_the_exporters_mode_counts_only_when_asked(exporter, tmp_path, job_file, is_asked):
    job_file.write_text("7\n")
    variables = {"GPUWARDEN_USAGE": "true"} if is_asked else {}
    options = ("-a", "127.0.0.1:0", "-c", 300, "--hpc-job-mapping-dir", job_file.parent)
    agent = exporter(*options, **variables)
    agent.until(lambda scrape: scrape.find(SECONDS if is_asked else "gpuwarden_owner_info"))
    agent.stop()
    assert bool(stored(tmp_path)) == is_asked


def test_no_usage_and_a_command_without_an_agent_write_nothing(serve, machine, tmp_path, job_file):
    job_file.write_text("7\n")
    variables = {"GPUWARDEN_HPC_JOB_MAPPING_DIR": job_file.parent, "GPUWARDEN_SIM": machine.folder}
    agent = serve("--no-usage", **variables)
    agent.until(lambda scrape: scrape.find("gpuwarden_owner_info"))
    agent.stop()
    done = run("status", GPUWARDEN_STATE_DIR=tmp_path / "state", **variables)
    assert "job 7" in done.stdout, done.stderr
    assert stored(tmp_path) == []
    refused = run("serve", "--no-usage", "--owner-totals", **variables)
    assert "--owner-totals needs the usage records" in refused.stderr


def test_dcgm_alone_measures_usage_too(serve, machine, job_file):
    machine.load("0", 0.5)
    job_file.write_text("7\n")
    agent = serve("--hpc-job-mapping-dir", job_file.parent, "--dcgm-only", "--owner-totals")
    agent.until(lambda scrape: scrape.find("gpuwarden_owner_busy_gpu_seconds_total"))
    job_file.unlink()
    scrape = agent.until(lambda scrape: scrape.find("gpuwarden_owner_end_timestamp_seconds"))
    busy, measured = (
        scrape.value(f"gpuwarden_owner_{name}_gpu_seconds_total") for name in ("busy", "measured")
    )
    assert busy / measured == pytest.approx(0.5, abs=0.05)


def test_a_state_folder_that_cannot_be_written_costs_only_the_records(serve, tmp_path, job_file):
    (tmp_path / "file").touch()
    job_file.write_text("7\n")
    agent = serve("--hpc-job-mapping-dir", job_file.parent, "--state-dir", tmp_path / "file/state")
    agent.until(lambda scrape: scrape.find("gpuwarden_owner_info"))
    job_file.unlink()
    scrape = agent.until(lambda scrape: scrape.find(SECONDS))
    assert scrape.value("gpuwarden_source_up", source="usage") == 0
    wait_for(lambda: "usage record " in agent.log, lambda: agent.log)
