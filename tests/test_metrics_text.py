"""The writer that keeps text from one page to the next."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from gpuwarden.metrics.renderer import TextWriter, to_text
from gpuwarden.model.field import Kind
from gpuwarden.model.snapshot import Family

LABELS = st.sampled_from([(("pod", name),) for name in ("a", "b", '"', "")])
FAMILIES = st.builds(
    Family,
    st.sampled_from("xy"),
    st.sampled_from([Kind.GAUGE, Kind.COUNTER]),
    st.sampled_from(["Old.", "New."]),
    st.lists(st.tuples(LABELS, st.sampled_from([1, 0.5])), max_size=2),
)


@given(st.lists(st.lists(FAMILIES, max_size=3), max_size=6))
def test_a_page_does_not_depend_on_those_before(pages):
    assert list(map(TextWriter().write, pages)) == list(map(to_text, pages))


def test_a_list_that_was_changed_in_place_is_written_anew():
    writer, series = TextWriter(), [((("gpu", "0"),), 1)]
    families = [Family("x", Kind.GAUGE, "", series)]
    writer.write(families)
    series[0] = ((("gpu", "0"),), 2)
    assert writer.write(families).endswith(b'x{gpu="0"} 2\n')


def test_the_labels_of_owners_that_have_gone_are_dropped():
    writer = TextWriter()
    tracemalloc.start()
    for turn in range(200):
        series = [((("pod", f"{turn + each:01000}"),), 1) for each in range(8)]
        writer.write([Family("x", Kind.GAUGE, "", series)])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 100_000
