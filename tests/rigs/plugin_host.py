"""The kubelet's side of the device plugin API, on bytes and without the product's schema."""

import asyncio
import contextlib
from collections import defaultdict

from grpclib.client import Channel, UnaryStreamMethod, UnaryUnaryMethod
from grpclib.exceptions import GRPCError, StreamTerminatedError

from gpuwarden.sim.kubelet import RawCodec, field, serving


def fields_of(message):
    """Decode a protobuf message into lists of bytes or numbers, by field number."""
    found, data = defaultdict(list), iter(message)

    def number():
        value = shift = 0
        while (byte := next(data)) & 0x80:
            value, shift = value | (byte & 0x7F) << shift, shift + 7
        return value | byte << shift

    for tag in data:
        value = number()
        found[tag >> 3].append(bytes(next(data) for _ in range(value)) if tag & 7 else value)
    return found


def _flat(message):
    values = (value for _, (value,) in sorted(fields_of(message).items()))
    return tuple(each.decode() if isinstance(each, bytes) else each for each in values)


class PluginHost:
    def __init__(self, folder):
        self.folder = folder
        # By resource and id.
        self.health, self.numa = {}, {}
        self._channels = {}

    @contextlib.asynccontextmanager
    async def running(self):
        """Serve the registration socket. Like the kubelet, it first clears its folder."""
        for path in self.folder.iterdir():
            path.unlink()
        self.health, self._watches = {}, []
        methods = {"/v1beta1.Registration/Register": self._register}
        async with serving(self.folder / "kubelet.sock", methods):
            try:
                yield self
            finally:
                for watch in self._watches:
                    watch.cancel()
                for channel in self._channels.values():
                    channel.close()

    def usable(self, resource="nvidia.com/gpu"):
        return {name for name, state in self.health.get(resource, {}).items() if state == "Healthy"}

    async def allocate(self, *ids, resource="nvidia.com/gpu"):
        reply = await self._call(resource, "Allocate", field(1, field(1, *ids)))
        (grant,) = map(fields_of, fields_of(reply)[1])
        return {
            "env": dict(map(_flat, grant[1])),
            "mounts": [_flat(each) for each in grant[2]],
            "nodes": [_flat(each) for each in grant[3]],
            "cdi": [_flat(each)[0] for each in grant[5]],
        }

    async def prefer(self, available, size, resource="nvidia.com/gpu"):
        request = field(1, field(1, *available) + bytes([3 << 3, size]))
        reply = await self._call(resource, "GetPreferredAllocation", request)
        return [each.decode() for each in fields_of(fields_of(reply)[1][0])[1]]

    async def _call(self, resource, name, request):
        path = f"/v1beta1.DevicePlugin/{name}"
        return await UnaryUnaryMethod(self._channels[resource], path, bytes, bytes)(request)

    async def _register(self, stream):
        request = fields_of(await stream.recv_message())
        version, endpoint, resource = (request[number][0].decode() for number in (1, 2, 3))
        assert (version, "/" in endpoint) == ("v1beta1", False)
        if resource in self._channels:
            self._channels[resource].close()
        self._channels[resource] = Channel(path=str(self.folder / endpoint), codec=RawCodec())
        await self._call(resource, "GetDevicePluginOptions", b"")
        self._watches.append(asyncio.create_task(self._watch(resource)))
        await stream.send_message(b"")

    async def _watch(self, resource):
        path = "/v1beta1.DevicePlugin/ListAndWatch"
        method = UnaryStreamMethod(self._channels[resource], path, bytes, bytes)
        with contextlib.suppress(GRPCError, StreamTerminatedError):
            async with method.open() as stream:
                await stream.send_message(b"", end=True)
                async for reply in stream:
                    self._take(resource, [fields_of(each) for each in fields_of(reply)[1]])

    def _take(self, resource, devices):
        self.health[resource] = {each[1][0].decode(): each[2][0].decode() for each in devices}
        for each in (each for each in devices if each[3]):
            (node,) = fields_of(each[3][0])[1]
            self.numa[each[1][0].decode()] = sum(fields_of(node)[1])
