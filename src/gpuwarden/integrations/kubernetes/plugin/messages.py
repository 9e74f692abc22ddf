"""The messages and fields of the device plugin API v1beta1 that gpuwarden uses."""

from gpuwarden.integrations.kubernetes.grpc_messages import message_classes

VERSION = "v1beta1"
REGISTER = f"/{VERSION}.Registration/Register"
SERVICE = f"/{VERSION}.DevicePlugin/"

api = message_classes(
    {
        "Empty": {},
        "DevicePluginOptions": {2: ("has_preference", "bool")},
        "RegisterRequest": {
            1: ("version", "string"),
            2: ("endpoint", "string"),
            3: ("resource", "string"),
            4: ("options", "DevicePluginOptions"),
        },
        "ListAndWatchResponse": {1: ("devices", ["Device"])},
        "Device": {1: ("id", "string"), 2: ("health", "string"), 3: ("topology", "Topology")},
        "Topology": {1: ("nodes", ["NumaNode"])},
        "NumaNode": {1: ("id", "int")},
        # PreferredAllocationRequest in the API.
        "Preferences": {1: ("containers", ["ContainerRequest"])},
        "ContainerRequest": {
            1: ("available", ["string"]),
            2: ("required", ["string"]),
            3: ("size", "int"),
        },
        # PreferredAllocationResponse and AllocateRequest have this same form.
        "IdLists": {1: ("containers", ["Ids"])},
        "Ids": {1: ("ids", ["string"])},
        "AllocateResponse": {1: ("containers", ["ContainerAllocateResponse"])},
        "ContainerAllocateResponse": {
            # On the wire, a map is a list of its entries.
            1: ("variables", ["Variable"]),
            2: ("mounts", ["Mount"]),
            3: ("nodes", ["DeviceSpec"]),
            5: ("cdi_devices", ["CdiDevice"]),
        },
        "Variable": {1: ("name", "string"), 2: ("value", "string")},
        "Mount": {1: ("inside", "string"), 2: ("outside", "string"), 3: ("read_only", "bool")},
        "DeviceSpec": {1: ("inside", "string"), 2: ("outside", "string"), 3: ("rights", "string")},
        "CdiDevice": {1: ("name", "string")},
    }
)
