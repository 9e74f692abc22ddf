import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwarden.agent.registry import entity_fields
from gpuwarden.base.errors import InputError
from gpuwarden.base.text_files import read_text
from gpuwarden.model.counters import Naming, apply_naming
from gpuwarden.model.counters_csv import parse_counters

PLAIN = """# Clocks
DCGM_FI_DEV_SM_CLOCK,  gauge, Clock é.

DCGM_FI_DEV_DEC_UTIL , counter, Decoder # use
DCGM_FI_DRIVER_VERSION, label, Driver
"""
ROWS = [
    ("DCGM_FI_DEV_SM_CLOCK", "gauge", "Clock é."),
    ("DCGM_FI_DEV_DEC_UTIL", "counter", "Decoder # use"),
    ("DCGM_FI_DRIVER_VERSION", "label", "Driver"),
]


def rows(text, naming=Naming.CLASSIC):
    counters, warnings = parse_counters(text, "x.csv", entity_fields=entity_fields)
    return [(each.name, each.kind, each.help) for each in apply_naming(counters, naming)], warnings


@pytest.mark.parametrize(
    "data",
    [
        *(PLAIN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\r").encode(),
        PLAIN.replace(",", ";").encode(),
        PLAIN.replace(",", "\t").encode(),
        PLAIN.replace("\n", ",,\n").encode(),
        PLAIN.replace("gauge", "Gauge").replace("# Clocks", "  # Clocks").encode(),
        ("dcgm_exporter counters\n" + PLAIN + "DCGM_FI_DRIVER_VERSION, label # again").encode(),
        PLAIN.replace("Clock é.", '"Clock\né."').encode(),
        ("Our counters\nname,type,help\n" + PLAIN).encode(),
        "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in ROWS).encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "x.csv").write_bytes(data)
    assert rows(read_text(tmp_path / "x.csv")) == (ROWS, [])


@pytest.mark.parametrize(
    ("cell", "help_text"),
    [
        ("a, b; c", "a, b; c"),
        ('"a, ""b"""', 'a, "b"'),
        ("", "Temperature of the GPU die. Unit: °C."),
    ],
)
def test_help_text(cell, help_text):
    assert rows(f"DCGM_FI_DEV_GPU_TEMP, gauge, {cell}")[0][0][2] == help_text


@pytest.mark.parametrize(
    ("row", "hint"),
    [
        ("DCGM_FI_DEV_GPU_TMP, gauge, x", "did you mean DCGM_FI_DEV_GPU_TEMP?"),
        ("dcgm_fi_dev_gpu_temp, gauge, x", "did you mean DCGM_FI_DEV_GPU_TEMP?"),
        ("DCGM_FI_DEV_GPU_TEMP, guage, x", "use gauge, counter or label"),
        ("DCGM_FI_DEV_GPU_TEMP", "use gauge, counter or label"),
        ("DCGM_FI_DEV_SERIAL, gauge, x", "must be label"),
        ("DCGM_FI_PROF_NVLINK_TX_BYTES_PER_LINK, label, x", "must be gauge"),
        ("DCGM_FI_DEV_PCIE_TX_THROUGHPUT, gauge, x", "use DCGM_FI_PROF_PCIE_TX_BYTES"),
        ("DCGM_FI_DEV_VGPU_VM_ID, counter, x", "DCGM's fields that gpuwarden does not"),
        ("DCGM_FI_DEV_CONNECTX_HEALTH, gauge", "DCGM's fields that gpuwarden does"),
        ("DCGM_FI_DEV_CPU_AFFINITY_0, gauge", "DCGM's fields that gpuwarden does not"),
        ("DCGM_FI_DEV_CPU_UTIL_TOTL, gauge", "did you mean DCGM_FI_DEV_CPU_UTIL_TOTAL?"),
        ("DCGM_FI_DEV_NVSWITCH_LINK_STATE, gauge", "mean DCGM_FI_DEV_NVSWITCH_LINK_STATUS?"),
        ("DCGM_FI_DEV_CPU_MODEL, gauge", "must be label"),
        ("DCGM_FI_DEV_ECC_DBE_VOL_TOTL, counter, x", "did you mean DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"),
        ("DCGM_EXP_XID_ERRORS_COUNT, gauge, x", "dcgm-exporter's own"),
        ("DCGM_FI_DEV_SM_CLOCK, counter, x", "listed twice"),
    ],
)
def test_an_unusable_row_is_skipped_with_its_line_and_cause(row, hint):
    found, (warning,) = rows(PLAIN + row)
    assert found == ROWS
    assert warning.startswith("x.csv, line 6: ")
    assert hint in warning
    with pytest.raises(InputError, match=r"x.csv, line 6: .*--strict"):
        parse_counters(PLAIN + row, "x.csv", strict=True)


@pytest.mark.parametrize(
    "row", ["DCGM_FI_DEV_GPU_TEMP gauge, Temperature", "<b>DCGM_FI_DEV_GPU_TEMP</b>&nbsp;,gauge"]
)
def test_a_damaged_first_row_is_not_taken_for_a_title(row):
    found, (warning,) = rows(f"{row}\n{PLAIN}")
    assert found == ROWS
    assert warning.startswith("x.csv, line 1: ")


@pytest.mark.parametrize(
    ("data", "hint"),
    [
        (b"# nothing\n", "no usable row"),
        (b"GPU_TEMP, gauge, x\n", "line 1"),
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
        (b"DCGM_FI_DEV_GPU_TEMP,guage\n" * 1002, "over 1000 unusable rows"),
        (b"PK\x03\x04\x14\x00\x00", "not a text file"),
    ],
    ids=["empty", "typo", "huge", "mostly bad", "binary"],
)
def test_an_unusable_file_is_refused(tmp_path, data, hint):
    (tmp_path / "x.csv").write_bytes(data)
    with pytest.raises(InputError, match=hint):
        rows(read_text(tmp_path / "x.csv"))


def test_a_renamed_row_keeps_its_words_only_while_it_keeps_its_unit():
    text = "dcgm_gpu_temp, counter, Heat\nDCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL, counter, In MB"
    (heat, traffic), _ = rows(text, Naming.CURRENT)
    assert heat == ("DCGM_FI_DEV_GPU_TEMP_CELSIUS", "counter", "Heat")
    assert traffic[:2] == ("DCGM_FI_DEV_NVLINK_THROUGHPUT_BYTES_PER_SECOND", "gauge")
    assert "bytes/s" in traffic[2]


def test_a_single_value_typed_as_a_histogram_gets_its_own_type():
    assert rows("DCGM_FI_DEV_GPU_TEMP, histogram, x") == (
        [("DCGM_FI_DEV_GPU_TEMP", "gauge", "x")],
        [],
    )


def test_both_names_never_repeat_a_family():
    text = "DCGM_FI_DEV_FB_USED_BYTES, gauge, a\nDCGM_FI_DEV_FB_USED, gauge, b"
    assert rows(text, Naming.BOTH) == rows(text)


@given(st.lists(st.sampled_from([*'",;\t\n\r#\\ x', "DCGM_FI_DEV_GPU_TEMP", "gauge", ",gauge,"])))
def test_any_text_gives_counters_or_a_refusal(parts):
    try:
        found, _ = rows("".join(parts))
    except InputError:
        return
    assert [row[:2] for row in found] == [("DCGM_FI_DEV_GPU_TEMP", "gauge")]
