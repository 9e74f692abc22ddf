"""Parses dcgm-exporter's flags, in every spelling that Go allows."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text import quoted

SWITCH, LIST = "switch", "list"
_TRUE, _FALSE = ("1", "t", "true"), ("0", "f", "false")
# The longest duration that Go can hold.
MAX_MILLISECONDS = (2**63 - 1) // 10**6
# Security settings: TLS and passwords, where the agent listens, and which pod labels it reveals.
_SECURITY_WORD = re.compile(
    r"m?tls|ssl|https|web|ca|auth|users?|(authent|authoriz|cert|passw|secret|secur|credential"
    r"|token|cipher|listen|addr|allow|deny|whitelist)[a-z]*"
)
_SECURITY_WHOLE = ("host", "port", "bind", "key", "keyfile")
_SECURITY_NAMES = (
    *("webconfigfile", "tlsserverconfig", "basicauthusers"),
    *("listen", "address", "systemdsocket", "allow"),
)


class Flag(NamedTuple):
    """One flag. Without a `help` it is accepted but ignored.

    `form` is SWITCH, LIST or the value's placeholder. A ~ in `short_variable` means DCGM_EXPORTER_.
    """

    name: str
    short: str
    short_variable: str
    form: str
    help: str = ""

    @property
    def variable(self) -> str:
        return self.short_variable.replace("~", "DCGM_EXPORTER_")


class FlagValue(NamedTuple):
    """A flag's text, and the flag, variable or YAML key that it came from."""

    text: str
    origin: str

    @property
    def is_on(self) -> bool:
        if (word := self.text.strip().lower()) not in (*_TRUE, *_FALSE):
            raise self.error("is not a switch's value; use true or false")
        return word in _TRUE

    @property
    def milliseconds(self) -> int:
        """The whole number as Go parses it, except that 010 is ten."""
        text = self.text.strip()
        try:
            number = int(text, 0 if re.search("[boxBOX]", text) else 10)
        except ValueError:
            number = 0
        if not (0 < number <= MAX_MILLISECONDS and text.isascii()):
            raise self.error("is not a valid time; give milliseconds")
        return number

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.origin}: {quoted(self.text)} {problem}")


# fmt: off
FLAGS = {flag.name: flag for flag in (
    Flag("collectors", "f", "~COLLECTORS", "FILE", "The CSV file that lists the fields to serve."),
    Flag("address", "a", "~LISTEN", "[HOST]:PORT", "The address to serve on. Default: :9400."),
    Flag("collect-interval", "c", "~INTERVAL", "MS", "How often to read the GPUs. Default: 30000."),
    Flag("configmap-data", "m", "~CONFIGMAP_DATA", "NAMESPACE:NAME",
         "Read the list of fields from the key 'metrics' of this ConfigMap."),
    Flag("devices", "d", "~DEVICES_STR", "SELECTOR",
         "What to serve: f (slices, and GPUs that have none), g[:LIST] (GPUs), i[:LIST] (slices) "
         "or g+i."),
    Flag("switch-devices", "s", "~OTHER_DEVICES_STR", "SELECTOR",
         "For the NVSwitch fields: f (everything), g[:LIST] (switches), i[:LIST] (links) or g+i."),
    Flag("cpu-devices", "p", "~CPU_DEVICES_STR", "SELECTOR",
         "For the Grace CPU fields: f (everything), g[:LIST] (CPUs), i[:LIST] (cores) or g+i."),
    Flag("use-old-namespace", "o", "~USE_OLD_NAMESPACE", SWITCH,
         "Use the label names of dcgm-exporter 1.x."),
    Flag("no-hostname", "n", "~NO_HOSTNAME", SWITCH, "Leave out the labels with the host's name."),
    Flag("replace-blanks-in-model-name", "rbmn", "~REPLACE_BLANKS_IN_MODEL_NAME", SWITCH,
         "Join the words of modelName with dashes."),
    Flag("remote-hostengine-info", "r", "DCGM_REMOTE_HOSTENGINE_INFO", "ADDRESS",
         "Read all values from this DCGM host engine instead of NVML."),
    Flag("kubernetes", "k", "~KUBERNETES", SWITCH, "Add labels for the pod that holds a device."),
    Flag("kubernetes-enable-pod-labels", "", "~KUBERNETES_ENABLE_POD_LABELS", SWITCH,
         "Also add the pod's own Kubernetes labels."),
    Flag("kubernetes-enable-pod-uid", "", "~KUBERNETES_ENABLE_POD_UID", SWITCH,
         "Also add the label pod_uid."),
    Flag("kubernetes-pod-label-allowlist-regex", "", "~KUBERNETES_POD_LABEL_ALLOWLIST_REGEX", LIST,
         "Add only the pod labels whose keys match one of these regular expressions."),
    Flag("kubernetes-virtual-gpus", "", "KUBERNETES_VIRTUAL_GPUS", SWITCH,
         "Serve a series for each pod on a shared device, with the label vgpu."),
    Flag("kubernetes-enable-dra", "", "KUBERNETES_ENABLE_DRA", SWITCH,
         "Also add labels for pods that got their devices through DRA."),
    Flag("pod-resources-kubelet-socket", "", "DCGM_POD_RESOURCES_KUBELET_SOCKET", "PATH",
         "The kubelet's PodResources socket."),
    Flag("hpc-job-mapping-dir", "", "DCGM_HPC_JOB_MAPPING_DIR", "DIR",
         "A folder with a file of job ids for each device."),
    Flag("container-labels", "", "~CONTAINER_LABELS", SWITCH,
         "Repeat a device's series for each container that uses it outside Kubernetes."),
    Flag("container-runtime-socket", "", "DCGM_CONTAINER_RUNTIME_SOCKET", "PATH",
         "The socket of Docker or Podman, which names those containers."),
    Flag("xid-count-window-size", "x", "~XID_COUNT_WINDOW_SIZE", "MS",
         "The time window in which XID errors are counted. Default: 300000."),
    Flag("clock-events-count-window-size", "", "~CLOCK_EVENTS_COUNT_WINDOW_SIZE", "MS",
         "The time window in which clock events are counted. Default: 300000."),
    Flag("web-config-file", "", "~WEB_CONFIG_FILE", "FILE",
         "The file that configures TLS and basic authentication."),
    Flag("web-systemd-socket", "", "~SYSTEMD_SOCKET", SWITCH,
         "Serve on the sockets that systemd passes, instead of --address."),
    Flag("health-require-gpus", "", "~HEALTH_REQUIRE_GPUS", SWITCH,
         "Make /health fail while no GPU is served."),
    Flag("debug", "", "~DEBUG", SWITCH, "Log debug messages too."),
    Flag("log-format", "", "~LOG_FORMAT", "text|json", "The format of the log."),
    Flag("config-file", "", "~CONFIG_FILE", "FILE", "dcgm-exporter's YAML file, version 1 or 2."),
    Flag("strict", "", "GPUWARDEN_STRICT", SWITCH,
         "Refuse to start if a row of the counters is unusable or a YAML key is unknown."),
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
    Flag("max-concurrent-scrapes", "", "~MAX_CONCURRENT_SCRAPES", "N"),
    Flag("enable-exporter-metrics", "", "~ENABLE_EXPORTER_METRICS", SWITCH),
    Flag("watch-max-keep-age", "", "~WATCH_MAX_KEEP_AGE", "DURATION"),
    Flag("watch-max-keep-samples", "", "~WATCH_MAX_KEEP_SAMPLES", "N"),
    Flag("help", "h", "", SWITCH, "Show this help."),
    Flag("version", "v", "", SWITCH, "Show the version."),
)}
# fmt: on
_BY_SPELLING = FLAGS | {flag.short: flag for flag in FLAGS.values() if flag.short}


def may_be_security_setting(name: str) -> bool:
    """Tell whether a flag or key looks like a security setting, even a mistyped one."""
    words = [each.lower() for each in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[:100])]
    joined = "".join(words)
    return (
        joined in _SECURITY_WHOLE
        or any(map(_SECURITY_WORD.fullmatch, words))
        or bool(difflib.get_close_matches(joined, _SECURITY_NAMES, n=1, cutoff=0.75))
    )


def split_arguments(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Split the flags from the words after them. Go stops at '--' or at the first non-flag."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-") and arguments[at] != "-":
        if arguments[at] == "--":
            return arguments[:at], arguments[at + 1 :]
        flag = _BY_SPELLING.get(arguments[at].removeprefix("-").removeprefix("-"))
        at += 2 if flag and flag.form != SWITCH else 1
    return arguments[:at], arguments[at:]


def warning_about_ignored(words: Sequence[str]) -> str:
    """Word the warning that the words after the flags are ignored.

    Raises InputError if they hold a security setting, or look like a mistyped command.
    """
    cause = f"reading the flags stops at {quoted(words[0])}"
    remedy = "remove that word (to give a switch a value, write it as in -k=false)"
    is_mistyped = difflib.get_close_matches(words[0][:100], ("config", "help"), cutoff=0.75)
    if is_mistyped or "validate" in words:
        raise InputError(f"{quoted(words[0])} is not a command; use 'config validate' or --help")
    for word in dict.fromkeys(each.partition("=")[0] for each in words if each.startswith("-")):
        flag = _BY_SPELLING.get(word.lstrip("-"))
        if may_be_security_setting(flag.name if flag else word) and (not flag or flag.help):
            raise InputError(f"{cause}, so {quoted(word)} would be ignored; {remedy}")
    surprise = " and does not turn a switch off" if words[0].lower() in _FALSE else ""
    return f"{cause}, so {quoted(' '.join(words))} has no effect{surprise}; {remedy}"


def parse_flags(arguments: Sequence[str], environ: Mapping[str, str]) -> dict[str, FlagValue]:
    """Give the values by long name. A flag overrides its variable. Raises InputError."""
    given: dict[str, FlagValue] = {}
    rest = list(split_arguments(arguments)[0])
    while rest:
        spelled, has_value, text = rest.pop(0).partition("=")
        name = spelled.removeprefix("-").removeprefix("-")
        if name not in _BY_SPELLING:
            hint = did_you_mean(name, FLAGS)
            raise InputError(f"{quoted(spelled)} is not a dcgm-exporter flag{hint}; see --help")
        flag = _BY_SPELLING[name]
        if not has_value and flag.form != SWITCH and not rest:
            raise InputError(f"{spelled} needs a value; see --help")
        if not has_value:
            text = "true" if flag.form == SWITCH else rest.pop(0)
        if flag.form == LIST and flag.name in given:
            text = f"{given[flag.name].text},{text}"
        given[flag.name] = FlagValue(text, spelled)
    variables = {
        flag.name: FlagValue(environ[flag.variable], flag.variable)
        for flag in FLAGS.values()
        if environ.get(flag.variable)
    }
    return variables | given
