"""The switches on the real libdcgm, with the mock of NVSDM that is built into it."""

import os
from pathlib import Path

import pytest

DEV = "DCGM_FI_DEV_NVSWITCH_"
SWITCHES, PORTS = range(2), range(3)


@pytest.mark.parametrize("is_embedded", [True, False], ids=["embedded", "nv-hostengine"])
def test_each_counter_is_on_its_own_link_and_a_lacking_field_spoils_none(stack, is_embedded):
    if not Path(os.environ["E2E_DCGM"], "libdcgmmodulenvswitch.so.4").exists():
        pytest.skip("E2E_DCGM lacks the NVSwitch module of DCGM 4.6")
    sent = {(switch, port): 1000 * (switch + 1) + port for switch in SWITCHES for port in PORTS}
    stack.add_switches(sent)
    names = ("THROUGHPUT_TX", "LINK_THROUGHPUT_TX", "LINK_FLIT_ERRORS", "LINK_TX_BYTES_TOTAL")
    counters = stack.folder / "switches.csv"
    counters.write_text("".join(f"{DEV}{name}, counter\n" for name in names))
    engine = () if is_embedded else stack.start_engine()
    agent = stack.serve("--dcgm", "on", *engine, "--counters", counters)
    scrape = agent.until(lambda found: len(found.find(f"{DEV}LINK_THROUGHPUT_TX")) == len(sent))
    for (switch, port), count in sent.items():
        labels = {"nvswitch": f"nvswitch{switch}", "nvlink": port}
        assert scrape.value(f"{DEV}LINK_THROUGHPUT_TX", **labels) == count
    sums = [scrape.value(f"{DEV}THROUGHPUT_TX", nvswitch=f"nvswitch{n}") for n in SWITCHES]
    assert sums == [3003, 6003]
    assert not scrape.find(f"{DEV}LINK_FLIT_ERRORS")
