"""Which devices slurmd keeps under AutoDetect, their order in each version, and slices by File=."""

import pytest

from rigs.scheduled import unresolved
from rigs.slurm import by_minor, jobs, mapped, record, write

CAP = "/dev/nvidia-caps/nvidia-cap"


def a_minute_later(hpc):
    hpc.now += 60
    return hpc.cycle()


def version_calls(hpc):
    return [call for call in hpc.slurm.calls if "show node" in call]


@pytest.mark.parametrize(
    ("gres_conf", "gres", "expected"),
    [
        ("AutoDetect=nvml", "gpu:a100:2", ["0", "2"]),
        ("AutoDetect=nvml", "gpu:A100-SXM4:2(S:0),shard:8", ["0", "2"]),
        ("AutoDetect=nvml", "gpu:nvidia_a100-sxm4-40gb:2", ["0", "2"]),
        ("AutoDetect=nvml", "gpu:tesla_t4:1", ["1"]),
        ("AutoDetect=nvml", "gpu:t4:1,gpu:a100:2", ["0", "1", "2"]),
        ("AutoDetect=nvml\nName=gpu Type=a100 Count=2", "gpu:a100:2", ["0", "2"]),
        ("AutoDetect=nvml\nName=gpu Type=t4 File={1}", "gpu:a100:2", ["0", "2"]),
        ("AutoDetect=nvml\nName=gpu Type=a100 File={0}", "gpu:a100:1", ["0"]),
        ("AutoDetect=nvml\nName=gpu Type=t4 File={1}", "gpu:a100:2,gpu:t4:1", ["0", "1", "2"]),
        # Fewer or more cards have the type than are counted, or nothing says which are meant.
        ("AutoDetect=nvml", "gpu:a100:3", [None] * 3),
        ("AutoDetect=nvml", "gpu:a100:1", [None]),
        ("AutoDetect=nvml", "gpu:2", [None] * 2),
    ],
)
def test_gpus_of_other_types_are_left_out(hpc, gres_conf, gres, expected):
    hpc.machine.create("a100,t4,a100")
    hpc.slurm.gres(gres_conf.format(*map(hpc.file, range(3))), gres)
    assert mapped(hpc, len(expected)) == expected


def test_a_display_gpu_is_left_out_by_minor_and_when_it_is_not_watched(hpc):
    hpc.machine.create("a100,t4,a100")
    hpc.slurm.gres("AutoDetect=nvidia", "gpu:a100:2")
    assert mapped(hpc, 2) == by_minor(hpc, (0, 2))
    hpc.slurm.gres("AutoDetect=nvml", "gpu:a100:2")
    assert mapped(hpc, 2, devices="g:0,2") == ["0", "2"]


def test_without_the_nodes_gres_a_mix_of_gpus_is_unknown(hpc, caplog):
    hpc.machine.create("a100,t4,a100")
    hpc.slurm.conf("gres.conf", "AutoDetect=nvml")
    hpc.slurm.conf("slurm.conf", "")
    assert mapped(hpc, 2) == [None, None]
    assert "the GPUs differ" in caplog.text


def test_files_whose_type_matches_no_gpu_go_by_minor_or_by_their_links(hpc):
    hpc.slurm.gres("AutoDetect=nvml\nName=gpu Type=big File=/dev/nvidia[0-3]", "gpu:big:4")
    assert mapped(hpc) == by_minor(hpc) != ["0", "1", "2", "3"]
    first, second = map(int, by_minor(hpc)[:2])
    lines = (f"{hpc.file(first)} Links=0,-1", f"{hpc.file(second)} Links=-1,0")
    text = "".join(f"Name=gpu Type=big File={line}\n" for line in lines)
    hpc.slurm.gres(f"AutoDetect=nvml\n{text}", "gpu:big:2")
    assert mapped(hpc, 2) == [str(second), str(first)]


def test_files_is_another_word_for_file(hpc):
    hpc.slurm.gres("Name=gpu Files=/dev/nvidia[0-3]")
    assert mapped(hpc) == by_minor(hpc)


@pytest.mark.parametrize("detection", ["off", "nvml"])
@pytest.mark.parametrize("part", ["access", "ci0/access"])
def test_slices_by_one_capability_file_each(hpc, detection, part):
    hpc.machine.create("a100")
    layout = (("1g.5gb", 0), ("1g.5gb", 1), ("3g.20gb", 4))
    ids = [hpc.add_slice(0, profile, start) for profile, start in layout]
    table = (f"gpu{hpc.gpu(0)['minor']}/gi{each}/{part} {3 + 9 * each}\n" for each in ids)
    write(hpc.host_root / "proc/driver/nvidia-caps/mig-minors", "".join(table))
    lines = (
        f"Name=gpu Type={profile} File={CAP}{3 + 9 * each}\n"
        for (profile, _), each in zip(layout, ids, strict=True)
    )
    hpc.slurm.gres(f"AutoDetect={detection}\n{''.join(lines)}", "gpu:1g.5gb:2,gpu:3g.20gb:1")
    # AutoDetect matches none of these files, and sorts them.
    assert mapped(hpc, 3) == [f"0.{each}" for each in (ids if detection == "off" else sorted(ids))]


@pytest.mark.parametrize("detection", ["nvidia", "nvml"])
def test_a_capability_file_sorts_before_a_gpus_file(hpc, detection):
    """Neither has links here, and in slurmd's order of files "nvidia-" comes before "nvidia0"."""
    hpc.machine.create("a100,t4")
    first = hpc.add_slice(0, "3g.20gb", 0)
    table = f"gpu{hpc.gpu(0)['minor']}/gi{first}/access 21\n"
    write(hpc.host_root / "proc/driver/nvidia-caps/mig-minors", table)
    lines = f"Name=gpu Type=small File={hpc.file(1)}\nName=gpu Type=3g.20gb File={CAP}21"
    hpc.slurm.gres(f"AutoDetect={detection}\n{lines}", "gpu:small:1,gpu:3g.20gb:1")
    assert mapped(hpc, 2) == [f"0.{first}", "1"]


@pytest.fixture
def mixed(hpc):
    """GPUs 0 and 2 have two slices each. Returns each version's order of the devices."""
    made = {
        gpu: [f"{gpu}.{hpc.add_slice(gpu, '3g.40gb', start)}" for start in (0, 4)] for gpu in (0, 2)
    }
    hpc.slurm.gres("AutoDetect=nvml", "gpu:h100:2,gpu:3g.40gb:4")
    low, high = (made[int(gpu)] for gpu in by_minor(hpc, made))
    # GPU 1 ties with the second slice of each GPU, and then the minors decide.
    seconds = [made[int(gpu)][1] if gpu != "1" else gpu for gpu in by_minor(hpc, range(3))]
    return {
        "old": [low[0], high[0], *seconds, "3"],
        "new": ["1", "3", *sorted(low, key=float), *sorted(high, key=float)],
    }


@pytest.mark.parametrize(
    ("version", "order"),
    [("22.05.8", "old"), ("23.02.6", "old"), ("23.02.7", "new"), ("23.11.0-0rc1", "new")],
)
def test_slices_interleave_up_to_23_02_6(hpc, mixed, version, order):
    hpc.slurm.version(version)
    assert mapped(hpc, 6) == mixed[order]


def test_an_old_slurm_names_a_slice_by_its_rounded_memory(hpc):
    hpc.machine.create("h100,t4")
    part = f"0.{hpc.add_slice(0, '7g.80gb', 0)}"
    hpc.slurm.version("22.05.8")
    hpc.slurm.gres("AutoDetect=nvml", "gpu:7g.79gb:1")
    assert mapped(hpc, 1) == [part]


@pytest.mark.parametrize(
    ("version", "cause"), [("", "slurmd's version"), ("21.08.8", "before 22.05")]
)
def test_without_a_known_order_for_the_version_slices_have_no_owner(
    hpc, mixed, caplog, version, cause
):
    hpc.slurm.version(version)
    assert (mapped(hpc, 6), unresolved(hpc.scrape())) == ([None] * 6, {"no_map": 6})
    assert cause in caplog.text
    hpc.slurm.version("24.05.1")
    if version:  # one that has answered is asked again only for a new job
        hpc.slurm.start(9, record(9, ""))
    assert dict(jobs(a_minute_later(hpc)))["1"] == mixed["new"][0]


def test_where_the_versions_agree_none_is_needed(hpc):
    hpc.slurm.version("")
    hpc.slurm.gres("AutoDetect=nvml")
    assert mapped(hpc) == ["0", "1", "2", "3"]


def test_an_old_slurm_cannot_have_seen_slices_beyond_a_gap(hpc, mixed, caplog):
    hpc.machine.remove_slice("0", 0)
    hpc.slurm.version("22.05.8")
    hpc.slurm.gres("AutoDetect=nvml", "gpu:5")
    assert mapped(hpc, 5) == [None] * 5
    assert "NVML's index of each" in caplog.text


def test_an_upgrade_is_noticed_at_the_next_job_and_a_recent_slurmd_is_asked_once(hpc, mixed):
    hpc.slurm.version("23.02.6")
    assert mapped(hpc, 1) == mixed["old"][:1]
    a_minute_later(hpc)
    assert version_calls(hpc) == ["scontrol show node gpu1"]
    hpc.slurm.version("23.02.7")
    for job in (2, 3):
        hpc.slurm.end(job - 1)
        hpc.slurm.start(job, record(job, "gpu:1(IDX:0)"))
        assert jobs(a_minute_later(hpc)) == [(str(job), mixed["new"][0])]
    assert len(version_calls(hpc)) == 2


def test_without_autodetect_the_version_is_not_asked_for(hpc):
    assert (mapped(hpc), version_calls(hpc)) == (["2", "0", "3", "1"], [])
