"""The device plugin API v1beta1, as far as we speak it."""

from gpuwarden.integrations.kubernetes.schema import message_classes

VERSION = "v1beta1"
REGISTER = f"/{VERSION}.Registration/Register"
SERVICE = f"/{VERSION}.DevicePlugin/"

api = message_classes(
    {
        "Empty": {},
        "Options": {2: ("has_preference", "bool")},
        "Registration": {
            1: ("version", "string"),
            2: ("endpoint", "string"),
            3: ("resource", "string"),
            4: ("options", "Options"),
        },
        "Devices": {1: ("devices", ["Device"])},
        "Device": {1: ("id", "string"), 2: ("health", "string"), 3: ("topology", "Topology")},
        "Topology": {1: ("nodes", ["NumaNode"])},
        "NumaNode": {1: ("id", "int")},
        "Choices": {1: ("containers", ["Choice"])},
        "Choice": {1: ("available", ["string"]), 2: ("required", ["string"]), 3: ("size", "int")},
        # Both a preference and a request to allocate.
        "IdLists": {1: ("containers", ["Ids"])},
        "Ids": {1: ("ids", ["string"])},
        "Grants": {1: ("containers", ["Grant"])},
        "Grant": {
            # On the wire, a map is a list of its entries.
            1: ("variables", ["Variable"]),
            2: ("mounts", ["Mount"]),
            3: ("nodes", ["Node"]),
            5: ("cdi_devices", ["CdiDevice"]),
        },
        "Variable": {1: ("name", "string"), 2: ("value", "string")},
        "Mount": {1: ("inside", "string"), 2: ("outside", "string"), 3: ("read_only", "bool")},
        "Node": {1: ("inside", "string"), 2: ("outside", "string"), 3: ("rights", "string")},
        "CdiDevice": {1: ("name", "string")},
    }
)
