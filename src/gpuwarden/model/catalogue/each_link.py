"""Each NVLink of a GPU."""

from gpuwarden.model import units
from gpuwarden.model.field import Batched, Field, Getter, Kind, LinkCall, PerLink

_PREFIX = "DCGM_FI_DEV_NVLINK_"
STATE_ID = 165
# By the name's middle: NVML's counter, what it counts, and the first ids of DCGM's four runs.
_ERRORS = {
    "CRC_FLIT": (2, "Checksum errors in flow control", (400, 451, 406, 481)),
    "CRC_DATA": (3, "Checksum errors in data", (410, 457, 416, 484)),
    "REPLAY": (0, "Replayed transmissions", (420, 463, 426, 487)),
    "RECOVERY": (1, "Link recoveries", (430, 469, 436, 491)),
}


def _ids(firsts: tuple[int, ...]) -> list[int]:
    """List the ids of links 0 to 17. DCGM added them in runs of 6, 6, 3 and 3."""
    runs = zip(firsts, (6, 6, 3, 3), strict=True)
    return [first + step for first, length in runs for step in range(length)]


_TRAFFIC = {
    "": ((138, 139), "sent and received", _ids((440, 475, 446, 494))),
    "TX_": ((138,), "sent", list(range(825, 843))),
    "RX_": ((139,), "received", list(range(879, 897))),
}


def _register(number: int, name: str, counter: int, text: str, renamed: str) -> Field:
    source, text = PerLink(LinkCall.PRM_COUNTERS, (counter,)), f"{text}, from Blackwell on."
    name, new_name = f"{_PREFIX}PPCNT_{name}", f"{_PREFIX}PPCNT_{renamed}"
    return Field(number, name, units.COUNT, source, text, Kind.COUNTER, renamed=new_name)


# fmt: off
FIELDS = (
    Field(1508, f"{_PREFIX}GET_STATE", units.NUMBER, PerLink(LinkCall.FIELD_VALUES, (STATE_ID,)),
          "State of each link: 0 inactive, 1 active, 2 asleep, 3 active with traffic disabled.",
          renamed=f"{_PREFIX}LINK_STATUS"),
    *(
        Field(number, f"{_PREFIX}{name}_ERROR_PER_LINK_TOTAL", units.COUNT,
              PerLink(LinkCall.ERROR_COUNTER, (counter,)),
              f"{counted} on each link, before NVLink 5.", Kind.COUNTER)
        for number, (name, (counter, counted, _)) in enumerate(_ERRORS.items(), start=1525)
    ),
    *(
        Field(number, f"{_PREFIX}{way}THROUGHPUT_PER_LINK", units.THOUSAND_KIB_PER_SECOND,
              PerLink(LinkCall.FIELD_VALUES, ids, rate=True),
              f"Payload {verb} on each link in the last interval.")
        for number, (way, (ids, verb, _)) in enumerate(_TRAFFIC.items(), start=1529)
    ),
    Field(580, f"{_PREFIX}PPRM_OPER_RECOVERY", units.NUMBER,
          PerLink(LinkCall.PRM_COUNTERS, (1001,)),
          "Recovery status of each link, as in its PPRM register, from Blackwell on."),
    Field(581, f"{_PREFIX}PPCNT_RECOVERY_TIME_SINCE_LAST", units.SECONDS,
          PerLink(LinkCall.PRM_COUNTERS, (102,)),
          "Time since each link's last recovery, from Blackwell on.",
          other_names=(f"{_PREFIX}PPCNT_RECOVERY_SINCE_LAST_SECONDS",)),
    Field(582, f"{_PREFIX}PPCNT_RECOVERY_TIME_BETWEEN_LAST_TWO", units.MILLISECONDS,
          PerLink(LinkCall.PRM_COUNTERS, (103,)),
          "Time between each link's last two recoveries, from Blackwell on."),
    _register(583, "RECOVERY_TOTAL_SUCCESSFUL_EVENTS", 101,
              "Successful recoveries of each link", "RECOVERY_SUCCESSFUL_TOTAL"),
    _register(584, "PHYSICAL_SUCCESSFUL_RECOVERY_EVENTS", 2,
              "Successful recoveries of each link's physical layer",
              "PHYSICAL_RECOVERY_SUCCESSFUL_TOTAL"),
    _register(585, "PHYSICAL_LINK_DOWN_COUNTER", 1,
              "Times that each link went down", "PHYSICAL_LINK_DOWN_TOTAL"),
    _register(586, "PLR_RCV_CODES", 301, "Codewords received on each link", "PLR_RX_CODE_TOTAL"),
    _register(587, "PLR_RCV_CODE_ERR", 302,
              "Codewords received with errors on each link", "PLR_RX_CODE_ERROR_TOTAL"),
    _register(588, "PLR_RCV_UNCORRECTABLE_CODE", 303,
              "Uncorrectable codewords received on each link", "PLR_RX_CODE_UNCORRECTABLE_TOTAL"),
    _register(589, "PLR_XMIT_CODES", 304, "Codewords sent on each link", "PLR_TX_CODE_TOTAL"),
    _register(590, "PLR_XMIT_RETRY_CODES", 305,
              "Codewords sent again on each link", "PLR_TX_RETRY_CODE_TOTAL"),
    _register(591, "PLR_XMIT_RETRY_EVENTS", 306,
              "Retransmissions on each link", "PLR_TX_RETRY_EVENT_TOTAL"),
    _register(592, "PLR_SYNC_EVENTS", 307,
              "Synchronisations of each link's retransmission", "PLR_SYNC_EVENT_TOTAL"),
    _register(1509, "IBPC_PORT_XMIT_WAIT", 201, "Ticks in which each link waited to send",
              "IBPC_TX_WAIT_TOTAL"),
    *(
        Field(number, f"{_PREFIX}{name}_ERROR_COUNT_L{link}", units.COUNT,
              Getter("nvmlDeviceGetNvLinkErrorCounter", (link, counter)),
              f"{counted} on NVLink {link}.", Kind.COUNTER,
              renamed=f"{_PREFIX}{name}_ERROR_L{link}_TOTAL")
        for name, (counter, counted, firsts) in _ERRORS.items()
        for link, number in enumerate(_ids(firsts))
    ),
    *(
        Field(number, f"{_PREFIX}{way}BANDWIDTH_L{link}", units.THOUSAND_KIB_PER_SECOND,
              Batched(ids, (link,), rate=True),
              f"Payload {verb} on NVLink {link} in the last interval.",
              renamed=f"{_PREFIX}{way}THROUGHPUT_L{link}")
        for way, (ids, verb, numbers) in _TRAFFIC.items()
        for link, number in enumerate(numbers)
    ),
)
# fmt: on
