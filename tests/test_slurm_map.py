"""From a GRES index to the device."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwarden.agent.settings import load_settings
from gpuwarden.base.errors import InputError
from gpuwarden.integrations.slurm.hostlist import expand, listed
from rigs.scheduled import unresolved
from rigs.slurm import allocated, by_minor, jobs, mapped, record, write


def test_host_lists():
    assert expand("a[08-10,7],b, r[1-2]n[1-2]x") == [
        *("a08", "a09", "a10", "a7", "b", "r1n1x", "r1n2x", "r2n1x", "r2n2x")
    ]
    for text in ("a[1", "a]", "a[]", "a[2-1]", "a[1-999999999]", "[1-999][1-999]"):
        with pytest.raises(ValueError, match=r"pair up|not a number|too long"):
            expand(text)


@given(st.text("ab01-,[] ", max_size=12))
def test_a_host_list_expands_or_is_refused(text):
    try:
        names = expand(text)
    except ValueError:
        return
    assert all(name and not set(name) & set("[], ") for name in names)


_BRACKET = st.lists(st.sampled_from(["1", "01", "0-2", "8-11", "09-10"]), min_size=1, max_size=2)
_PART = st.sampled_from(["a", "1", "0", ","]) | _BRACKET.map(lambda each: f"[{','.join(each)}]")


@given(st.lists(_PART, max_size=4).map("".join), st.sets(st.text("a0129", max_size=4)))
def test_looking_names_up_agrees_with_expanding_the_list(text, others):
    names = set(expand(text))
    near = {edit for name in names for edit in (name[1:], name[:-1], f"0{name}", f"{name}0")}
    assert listed(text, names | near | others) == names


def test_the_order_is_neither_minors_nor_indexes(hpc):
    assert mapped(hpc) == ["2", "0", "3", "1"]
    assert by_minor(hpc) not in (["2", "0", "3", "1"], ["0", "1", "2", "3"])


def test_the_syntax_of_gres_conf(hpc):
    hpc.slurm.conf("more.conf", f'nodename=gpu[0-1] NAME = gpu \\\r\n  file="{hpc.file(1)}"\r\n')
    hpc.slurm.gres(
        f"\ufeff# Name=gpu File={hpc.file(0)}\n"
        f"NodeName=other Name=gpu File={hpc.file(0)}\n"
        "Name=nic File=/dev/nvidia0\n"
        f"Name=gpu File={hpc.file(3)} # File={hpc.file(0)}\n"
        "Include more.conf\nInclude *.d\n",
        "gpu:2",
    )
    assert mapped(hpc, 2) == ["3", "1"]


def test_a_range_of_files(hpc):
    hpc.slurm.gres("Name=gpu File=/dev/nvidia[0-3]")
    assert mapped(hpc) == by_minor(hpc)


def test_slurm_conf_orders_the_types(hpc):
    """As seen on Slurm 22.05, whatever the order of gres.conf."""
    kinds = {3: "h100", 2: "a100", 0: "h100", 1: "a100"}
    lines = [f"Name=gpu Type={kind} File={hpc.file(gpu)}\n" for gpu, kind in kinds.items()]
    hpc.slurm.gres("".join(lines), "gpu:a100:2,shard:8,gpu:h100:no_consume:2")
    assert mapped(hpc) == ["2", "1", "3", "0"]


def test_a_grant_of_another_type_than_the_map_has_there(hpc):
    hpc.slurm.gres("Name=gpu Type=h100 File=/dev/nvidia[0-3]", "gpu:h100:4")
    hpc.slurm.start(1, record(1, "gpu:a100:1(IDX:0)"))
    hpc.start()
    scrape = hpc.cycle()
    assert (jobs(scrape), unresolved(scrape)) == ([], {"conflict": 1})


@pytest.fixture
def sliced(hpc):
    """GPUs 0 and 2 have two slices each. Returns their names, by GPU."""
    names = {
        gpu: [f"{gpu}.{hpc.add_slice(gpu, '3g.40gb', start)}" for start in (4, 0)] for gpu in (0, 2)
    }
    return {gpu: sorted(each, key=float) for gpu, each in names.items()}


def test_slices_by_their_capability_files(hpc, sliced, caplog):
    minor, lines, table = hpc.gpu(2)["minor"], "", "config 1\nmonitor 2\n"
    for position, name in enumerate(reversed(sliced[2])):
        caps = [f"/dev/nvidia-caps/nvidia-cap{282 + 9 * position + i}" for i in range(2)]
        lines += f"Name=gpu MultipleFiles={hpc.file(2)},{','.join(caps)}\n"
        for file, path in zip(("access", "ci0/access"), caps, strict=True):
            table += f"gpu{minor}/gi{name[2:]}/{file} {path[-3:]}\n"
    hpc.slurm.gres(lines + f"Name=gpu File={hpc.file(1)}", "gpu:3")
    assert mapped(hpc, 3) == [None, None, "1"]
    assert "mig-minors" in caplog.text
    write(hpc.host_root / "proc/driver/nvidia-caps/mig-minors", table)
    assert jobs(hpc.cycle()) == [("1", sliced[2][1]), ("2", sliced[2][0]), ("3", "1")]


def test_autodetect_nvml_has_whole_gpus_first_and_then_slices_by_file(hpc, sliced):
    hpc.slurm.gres("AutoDetect=nvml", "gpu:h100:2,gpu:3g.40gb:4")
    first, second = map(int, by_minor(hpc, (0, 2)))
    assert mapped(hpc, 6) == ["1", "3", *sliced[first], *sliced[second]]


def test_each_compute_instance_is_a_device_to_slurm(hpc):
    part = f"0.{hpc.add_slice(0, '3g.40gb', 0, compute_instances=2)}"
    hpc.slurm.gres("AutoDetect=nvml", "gpu:5")
    assert mapped(hpc, 5) == ["1", "2", "3", part, part]
    assert hpc.scrape().value("gpuwarden_owner_share_ratio", job_id=4) == 0.5


def test_autodetect_nvidia_goes_by_minor_and_a_nodes_own_setting_wins(hpc):
    hpc.slurm.gres("NodeName=gpu1 AutoDetect=nvidia\nAutoDetect=nvml\nNodeName=x AutoDetect=off")
    assert mapped(hpc) == by_minor(hpc)


def test_autodetect_orders_the_files_that_are_listed(hpc):
    lines = "".join(f"Name=gpu File={hpc.file(gpu)}\n" for gpu in (3, 1))
    hpc.slurm.gres("AutoDetect=nvml\n" + lines, "gpu:2")
    assert mapped(hpc, 2) == ["1", "3"]


def test_autodetect_with_some_gpus_unwatched(hpc):
    hpc.slurm.gres("AutoDetect=nvml")
    assert mapped(hpc, devices="g:2,3") == [None, None, "2", "3"]
    assert unresolved(hpc.scrape()) == {}


@pytest.mark.parametrize(
    ("gres_conf", "gres", "cause"),
    [
        ("AutoDetect=full", "gpu:4", "two ways"),
        ("AutoDetect=nvml", "gpu:3", "counts other devices"),
        ("Name=gpu Count=4", "gpu:4", "neither AutoDetect nor a File"),
        ("Name=gpu File=/dev/nvidia[0-1]", "gpu:4", "fewer GPUs"),
        ("Name=gpu File=/dev/nvidia[0-", "gpu:4", "do not pair up"),
        ("Name=gpu File=/dev/dri/card[0-3]", "gpu:4", "name no GPU"),
        ("Include gres.conf", "gpu:4", "never end"),
        ("Include absent.conf", "gpu:4", "absent.conf: No such file"),
    ],
)
def test_an_order_that_cannot_be_known_is_not_guessed(hpc, caplog, gres_conf, gres, cause):
    hpc.slurm.gres(gres_conf, gres)
    assert mapped(hpc, 1) == [None]
    assert (unresolved(hpc.scrape()), allocated(hpc.scrape())) == ({"no_map": 1}, [None] * 4)
    assert cause in caplog.text
    assert "--gres-map" in caplog.text


def test_the_operators_map_needs_no_file(hpc):
    (hpc.host_root / "etc/slurm/gres.conf").unlink()
    part = f"3.{hpc.add_slice(3, '1g.10gb', 0)}"
    names = f"{hpc.gpu(1)['uuid']}, {part},{hpc.file(2)},0"
    assert mapped(hpc, gres_map=names) == ["1", part, "2", "0"]


@pytest.mark.parametrize(("text", "cause"), [("0,,1", "is not a device"), ("0,1,0", "twice")])
def test_a_bad_map_is_refused(text, cause):
    with pytest.raises(InputError, match=f"--gres-map: .*{cause}"):
        load_settings({"gres-map": text}, {})


def test_a_changed_gres_conf_is_followed(hpc):
    assert mapped(hpc, 1) == ["2"]
    hpc.slurm.gres(f"Name=gpu File={hpc.file(3)}", "gpu:1")
    assert jobs(hpc.cycle()) == [("1", "3")]


@pytest.fixture
def misplaced(hpc):
    """Job 1 has GPU 2 by the map, and runs on job 2's GPU 0."""
    for index in range(3):
        hpc.slurm.start(index + 1, record(index + 1, f"gpu:1(IDX:{index})"))
    hpc.use(1, 0, 0.9, pid=100)
    return hpc


def test_a_contradicted_map_counts_only_where_use_confirms_it(misplaced, caplog):
    misplaced.use(3, 3, 0.5, pid=300)
    misplaced.start()
    scrape = misplaced.cycle()
    assert (jobs(scrape), jobs(scrape, "process")) == ([("3", "3")], [("1", "0")])
    assert (unresolved(scrape), allocated(scrape)) == ({"conflict": 2}, [None, None, None, 1])
    assert scrape.value("gpuwarden_slurm_contradicted_jobs") == 1
    assert "job 1 uses GPU 0" in caplog.text

    for gpu in "03":
        misplaced.machine.load(gpu, 0)
    misplaced.slurm.end(1)
    scrape = misplaced.cycle()
    assert (jobs(scrape), allocated(scrape)) == ([("3", "3")], [None, None, None, 1])
    assert scrape.value("gpuwarden_slurm_contradicted_jobs") == 0

    misplaced.slurm.start(4, record(4, "gpu:1(IDX:0)"))
    misplaced.use(4, 2, 0.5, pid=400)
    assert allocated(misplaced.cycle()) == [1, 0, 1, 1]


def test_where_jobs_can_use_other_gpus_that_is_reported_and_takes_no_owner_away(misplaced):
    misplaced.slurm.conf("cgroup.conf", "ConstrainDevices=no")
    misplaced.start()
    scrape = misplaced.cycle()
    assert jobs(scrape) == [("1", "2"), ("2", "0"), ("3", "3")]
    assert jobs(scrape, "process") == [("1", "0")]
    assert scrape.value("gpuwarden_slurm_contradicted_jobs") == 1
