"""Which processes count as having the driver open."""

import shutil

import pytest

from gpuwarden.host import driver_users

AGENT, CHILD = 10, 11
WORKER = "python\0-m\0gpuwarden.driver.worker\0"


def users(root, parent, arguments):
    (folder := root / f"proc/{CHILD}/fd").mkdir(parents=True)
    (folder / "3").symlink_to("/dev/nvidia0")
    (folder.parent / "status").write_text(f"PPid:\t{parent}\n")
    (folder.parent / "cmdline").write_text(arguments)
    (root / "proc/self").symlink_to(str(AGENT))
    return [each.pid for each in driver_users.list_processes(root, None)]


@pytest.mark.parametrize(
    ("parent", "arguments", "expected"),
    [
        (AGENT, WORKER, []),
        (AGENT, "", []),  # killed a moment ago
        (AGENT, "a-hook\0", [CHILD]),
        (1, WORKER, [CHILD]),
        (1, "", [CHILD]),
    ],
)
def test_only_the_agents_own_workers_are_left_out(tmp_path, parent, arguments, expected):
    assert users(tmp_path, parent, arguments) == expected


def test_a_process_that_ends_during_the_listing_is_left_out(tmp_path, monkeypatch):
    open_files = driver_users._open_files

    def list_and_end(proc, pid):
        yield from open_files(proc, pid)
        shutil.rmtree(proc / str(pid))

    monkeypatch.setattr(driver_users, "_open_files", list_and_end)
    assert users(tmp_path, AGENT, WORKER) == []
