"""A scrape, as Prometheus's own parser reads it."""

from functools import lru_cache
from operator import itemgetter

from prometheus_client.parser import text_string_to_metric_families


# That parser is slow, and most lines are the same in the next scrape, or differ only in the value.
@lru_cache(maxsize=20_000)
def _parse_line(line):
    """The sample on a line, or None for a comment. Raises ValueError."""
    samples = [each for family in text_string_to_metric_families(line) for each in family.samples]
    return samples[0] if samples else None


@lru_cache(maxsize=20_000)
def _series(text):
    name, brace, labels = text.partition("{")
    # Each part is parsed by itself, since a device's series all have the same labels.
    named, labelled = _parse_line(f"{name} 0"), _parse_line(f"labels{brace}{labels} 0")
    assert (named.timestamp, labelled.timestamp) == (None, None), text
    return labelled._replace(name=named.name), repr((named.name, sorted(labelled.labels.items())))


@lru_cache(maxsize=20_000)
def _entry(line):
    """Return a line's sample and a text that identifies its series, or None for a comment."""
    if not line or line.startswith("#"):
        return _parse_line(line)
    series, _, value = line.rpartition(" ")
    sample, identity = _series(series)
    return sample._replace(value=_parse_line(f"value {value}").value), identity


class Scrape:
    """The samples of a metrics page. Scrapes share them, so a test must not change their labels."""

    def __init__(self, text):
        self.text = text
        entries = list(filter(None, map(_entry, text.split("\n"))))
        self.samples = list(map(itemgetter(0), entries))
        assert len(set(map(itemgetter(1), entries))) == len(entries), "a series appears twice"

    def find(self, name=None, gi=..., **labels):
        """Return the matching samples. `gi=None` means the GPU itself, without its slices."""
        if gi is not ...:
            labels["GPU_I_ID"] = gi
        found = [each for each in self.samples if name is None or each.name == name]
        for key, value in labels.items():
            wanted = None if value is None else str(value)
            found = [each for each in found if each.labels.get(key) == wanted]
        return found

    def one(self, name, **labels):
        (sample,) = self.find(name, **labels)
        return sample

    def value(self, name, **labels):
        return self.one(name, **labels).value if self.find(name, **labels) else None

    def names(self, **labels):
        return {sample.name for sample in self.find(**labels)}

    def devices(self, name="gpuwarden_device_info"):
        return {(each.labels["gpu"], each.labels.get("GPU_I_ID")) for each in self.find(name)}

    def profiling(self, **labels):
        found = self.find("gpuwarden_profiling_state", **labels)
        assert len(found) <= 1
        return found[0].labels["state"] if found else None

    def activity(self, **labels):
        return self.value("DCGM_FI_PROF_GR_ENGINE_ACTIVE", **labels)

    def up(self, gpu):
        return self.value("gpuwarden_device_up", gpu=gpu, gi=None)

    def source_up(self, source):
        return self.value("gpuwarden_source_up", source=source)

    def dropped(self, reason):
        return self.value("gpuwarden_source_dropped_values_total", reason=reason)
