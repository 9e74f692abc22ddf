"""dcgm-exporter's flags, in the spellings that Go allows."""

import difflib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text import quoted
from gpuwarden.dcgm_exporter.security import may_be_security_setting

SWITCH, LIST = "switch", "list"
_TRUE, _FALSE = ("1", "t", "true"), ("0", "f", "false")


class Flag(NamedTuple):
    """`effect` is empty for one that means nothing here. `form` is SWITCH, LIST or a word."""

    name: str
    short: str
    suffix: str
    form: str
    effect: str = ""

    @property
    def variable(self) -> str:
        return self.suffix.replace("~", "DCGM_EXPORTER_")


class Given(NamedTuple):
    text: str
    origin: str

    @property
    def is_on(self) -> bool:
        if self.text.strip().lower() not in (*_TRUE, *_FALSE):
            raise InputError(f"{self.origin}: {quoted(self.text)} is no switch; use true or false")
        return self.text.strip().lower() in _TRUE


# fmt: off
FLAGS = {flag.name: flag for flag in (
    Flag("collectors", "f", "~COLLECTORS", "FILE", "The counters file."),
    Flag("address", "a", "~LISTEN", "[HOST]:PORT", "Where to serve, :9400 by default."),
    Flag("collect-interval", "c", "~INTERVAL", "MS", "How often to read, 30000 by default."),
    Flag("configmap-data", "m", "~CONFIGMAP_DATA", "NAMESPACE:NAME",
         "The ConfigMap whose key 'metrics' has the counters."),
    Flag("devices", "d", "~DEVICES_STR", "SELECTOR", "f, g[:LIST], i[:LIST] or g+i."),
    Flag("use-old-namespace", "o", "~USE_OLD_NAMESPACE", SWITCH, "The label names of 1.x."),
    Flag("no-hostname", "n", "~NO_HOSTNAME", SWITCH, "Leave out the host labels."),
    Flag("replace-blanks-in-model-name", "rbmn", "~REPLACE_BLANKS_IN_MODEL_NAME", SWITCH,
         "Join the words of modelName with dashes."),
    Flag("remote-hostengine-info", "r", "DCGM_REMOTE_HOSTENGINE_INFO", "ADDRESS",
         "Take everything from this DCGM host engine."),
    Flag("kubernetes", "k", "~KUBERNETES", SWITCH, "Name the pods."),
    Flag("kubernetes-enable-pod-labels", "", "~KUBERNETES_ENABLE_POD_LABELS", SWITCH,
         "Add the pods' labels."),
    Flag("kubernetes-enable-pod-uid", "", "~KUBERNETES_ENABLE_POD_UID", SWITCH, "Add pod_uid."),
    Flag("kubernetes-pod-label-allowlist-regex", "", "~KUBERNETES_POD_LABEL_ALLOWLIST_REGEX", LIST,
         "Only the pod labels whose keys match."),
    Flag("kubernetes-virtual-gpus", "", "KUBERNETES_VIRTUAL_GPUS", SWITCH,
         "A series for each sharer of a device, with vgpu."),
    Flag("kubernetes-enable-dra", "", "KUBERNETES_ENABLE_DRA", SWITCH, "Name DRA's pods too."),
    Flag("pod-resources-kubelet-socket", "", "DCGM_POD_RESOURCES_KUBELET_SOCKET", "PATH",
         "The kubelet's socket."),
    Flag("hpc-job-mapping-dir", "", "DCGM_HPC_JOB_MAPPING_DIR", "DIR", "The job files."),
    Flag("xid-count-window-size", "x", "~XID_COUNT_WINDOW_SIZE", "MS", "300000 by default."),
    Flag("clock-events-count-window-size", "", "~CLOCK_EVENTS_COUNT_WINDOW_SIZE", "MS",
         "300000 by default."),
    Flag("web-config-file", "", "~WEB_CONFIG_FILE", "FILE", "TLS and basic authentication."),
    Flag("web-systemd-socket", "", "~SYSTEMD_SOCKET", SWITCH, "Serve on systemd's sockets."),
    Flag("health-require-gpus", "", "~HEALTH_REQUIRE_GPUS", SWITCH,
         "Make /health fail while no GPU is served."),
    Flag("debug", "", "~DEBUG", SWITCH, "Log everything."),
    Flag("log-format", "", "~LOG_FORMAT", "text|json", "The form of the log."),
    Flag("config-file", "", "~CONFIG_FILE", "FILE", "dcgm-exporter's YAML file, version 1 or 2."),
    Flag("strict", "", "GPUWARDEN_STRICT", SWITCH,
         "Refuse an unusable row of the counters, or an unknown YAML key."),
    Flag("switch-devices", "s", "~OTHER_DEVICES_STR", "SELECTOR"),
    Flag("cpu-devices", "p", "~CPU_DEVICES_STR", "SELECTOR"),
    Flag("kubernetes-gpu-id-type", "", "~KUBERNETES_GPU_ID_TYPE", "TYPE"),
    Flag("nvidia-resource-names", "", "NVIDIA_RESOURCE_NAMES", LIST),
    Flag("enable-dcgm-log", "", "~ENABLE_DCGM_LOG", SWITCH),
    Flag("dcgm-log-level", "", "~DCGM_LOG_LEVEL", "LEVEL"),
    Flag("dcgm-cleanup-timeout", "", "~DCGM_CLEANUP_TIMEOUT", "DURATION"),
    Flag("fake-gpus", "", "~USE_FAKE_GPUS", SWITCH),
    Flag("dump-enabled", "", "~DUMP_ENABLED", SWITCH),
    Flag("dump-directory", "", "~DUMP_DIRECTORY", "DIR"),
    Flag("dump-retention", "", "~DUMP_RETENTION", "HOURS"),
    Flag("dump-compression", "", "~DUMP_COMPRESSION", SWITCH),
    Flag("dump-min-interval", "", "~DUMP_MIN_INTERVAL", "DURATION"),
    Flag("dump-max-file-bytes", "", "~DUMP_MAX_FILE_BYTES", "N"),
    Flag("dump-max-total-bytes", "", "~DUMP_MAX_TOTAL_BYTES", "N"),
    Flag("dump-max-files", "", "~DUMP_MAX_FILES", "N"),
    Flag("hpc-job-mapping-max-file-bytes", "", "DCGM_HPC_JOB_MAPPING_MAX_FILE_BYTES", "N"),
    Flag("hpc-job-mapping-max-job-id-bytes", "", "DCGM_HPC_JOB_MAPPING_MAX_JOB_ID_BYTES", "N"),
    Flag("hpc-job-mapping-max-jobs-per-file", "", "DCGM_HPC_JOB_MAPPING_MAX_JOBS_PER_FILE", "N"),
    Flag("disable-startup-validate", "", "DISABLE_STARTUP_VALIDATE", SWITCH),
    Flag("enable-gpu-bind-unbind-watch", "", "~ENABLE_GPU_BIND_UNBIND_WATCH", SWITCH),
    Flag("gpu-bind-unbind-poll-interval", "", "~GPU_BIND_UNBIND_POLL_INTERVAL", "DURATION"),
    Flag("enable-pprof", "", "~ENABLE_PPROF", SWITCH),
    Flag("web-read-timeout", "", "~WEB_READ_TIMEOUT", "DURATION"),
    Flag("web-write-timeout", "", "~WEB_WRITE_TIMEOUT", "DURATION"),
    Flag("container-labels", "", "~CONTAINER_LABELS", SWITCH),
    Flag("container-runtime-socket", "", "DCGM_CONTAINER_RUNTIME_SOCKET", "PATH"),
    Flag("max-concurrent-scrapes", "", "~MAX_CONCURRENT_SCRAPES", "N"),
    Flag("enable-exporter-metrics", "", "~ENABLE_EXPORTER_METRICS", SWITCH),
    Flag("watch-max-keep-age", "", "~WATCH_MAX_KEEP_AGE", "DURATION"),
    Flag("watch-max-keep-samples", "", "~WATCH_MAX_KEEP_SAMPLES", "N"),
    Flag("help", "h", "", SWITCH, "Show this."),
    Flag("version", "v", "", SWITCH, "Show the version."),
)}
# fmt: on
_BY_SPELLING = FLAGS | {flag.short: flag for flag in FLAGS.values() if flag.short}


def split_arguments(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The flags, and the words after them. Go stops at '--', or at the first other word."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-") and arguments[at] != "-":
        if arguments[at] == "--":
            return arguments[:at], arguments[at + 1 :]
        flag = _BY_SPELLING.get(arguments[at].removeprefix("-").removeprefix("-"))
        at += 2 if flag and flag.form != SWITCH else 1
    return arguments[:at], arguments[at:]


def notice_of_unread(words: Sequence[str]) -> str:
    """Says that the words after the flags are not read.

    Raises InputError where they hold a security setting, or look like a mistyped command.
    """
    cause = f"the flags end at {quoted(words[0])}"
    remedy = "remove that word (a switch takes its value after '=')"
    is_near = difflib.get_close_matches(words[0][:100], ("config", "help"), cutoff=0.75)
    if is_near or "validate" in words:
        raise InputError(f"{quoted(words[0])} is no command; use 'config validate', or see --help")
    for word in dict.fromkeys(each.partition("=")[0] for each in words if each.startswith("-")):
        flag = _BY_SPELLING.get(word.lstrip("-"))
        if may_be_security_setting(flag.name if flag else word) and (not flag or flag.effect):
            raise InputError(f"{cause}, so {quoted(word)} would be passed over; {remedy}")
    surprise = " and turns no switch off" * (words[0].lower() in _FALSE)
    return f"{cause}, so {quoted(' '.join(words))} has no effect{surprise}; {remedy}"


def parse_flags(arguments: Sequence[str], environ: Mapping[str, str]) -> dict[str, Given]:
    """By long name. A flag beats its variable. Raises InputError."""
    given: dict[str, Given] = {}
    rest = list(split_arguments(arguments)[0])
    while rest:
        spelled, has_value, text = rest.pop(0).partition("=")
        name = spelled.removeprefix("-").removeprefix("-")
        if name not in _BY_SPELLING:
            hint = did_you_mean(name, FLAGS)
            raise InputError(f"{quoted(spelled)} is no flag of dcgm-exporter{hint}; see --help")
        flag = _BY_SPELLING[name]
        if not has_value and flag.form != SWITCH and not rest:
            raise InputError(f"{spelled} lacks its value; see --help")
        if not has_value:
            text = "true" if flag.form == SWITCH else rest.pop(0)
        if flag.form == LIST and flag.name in given:
            text = f"{given[flag.name].text},{text}"
        given[flag.name] = Given(text, spelled)
    variables = {
        flag.name: Given(environ[flag.variable], flag.variable)
        for flag in FLAGS.values()
        if environ.get(flag.variable)
    }
    return variables | given
