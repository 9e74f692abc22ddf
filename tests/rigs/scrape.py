"""A scrape, as Prometheus's own parser reads it."""

from functools import lru_cache

from prometheus_client.parser import text_string_to_metric_families


# That parser is slow, and most lines are the same in the next scrape, or differ only in the value.
@lru_cache(maxsize=20_000)
def _parse_line(line):
    """The sample on a line, or None for a comment. Raises ValueError."""
    samples = [each for family in text_string_to_metric_families(line) for each in family.samples]
    return samples[0] if samples else None


@lru_cache(maxsize=20_000)
def _sample_and_identity(line):
    series, _, value = line.rpartition(" ")
    name, brace, labels = series.partition("{")
    # Each part is parsed by itself, since a device's series all have the same labels.
    named, labelled = _parse_line(f"{name} 0"), _parse_line(f"labels{brace}{labels} 0")
    assert (named.timestamp, labelled.timestamp) == (None, None), line
    sample = labelled._replace(name=named.name, value=_parse_line(f"value {value}").value)
    return sample, (sample.name, frozenset(sample.labels.items()))


class Scrape:
    """The samples of a metrics page. Scrapes share them, so a test must not change their labels."""

    def __init__(self, text):
        self.text = text
        parsed = []
        for line in text.split("\n"):
            if line and not line.startswith("#"):
                parsed.append(_sample_and_identity(line))
            else:
                _parse_line(line)
        self.samples = [sample for sample, _ in parsed]
        assert len({identity for _, identity in parsed}) == len(parsed), "a series appears twice"

    def find(self, name=None, gi=..., **labels):
        """Return the matching samples. `gi=None` means the GPU itself, without its slices."""
        if gi is not ...:
            labels["GPU_I_ID"] = gi
        wanted = {key: None if value is None else str(value) for key, value in labels.items()}
        return [
            sample
            for sample in self.samples
            if name in (None, sample.name)
            and all(sample.labels.get(key) == value for key, value in wanted.items())
        ]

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

    def dropped(self, reason):
        return self.value("gpuwarden_source_dropped_values_total", reason=reason)
