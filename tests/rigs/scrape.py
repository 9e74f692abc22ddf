"""A scrape, as Prometheus's own parser reads it."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = []
        lines = [line for line in text.split("\n") if line and not line.startswith("#")]
        for family in text_string_to_metric_families(text):
            self.samples += family.samples
        # The parser appends _total to a counter's name, which Prometheus does not.
        names = [line.partition("{")[0] for line in lines]
        self.samples = [
            sample._replace(name=name) for sample, name in zip(self.samples, names, strict=True)
        ]
        identities = [(each.name, frozenset(each.labels.items())) for each in self.samples]
        assert len(set(identities)) == len(identities), "a series appears twice"

    def find(self, name=None, gi=..., **labels):
        """`gi=None` means the GPU itself; leaving it out means the GPU and its slices."""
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
