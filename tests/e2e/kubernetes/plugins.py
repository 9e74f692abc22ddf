"""A DRA driver and a device plugin for the simulated machine, which the real kubelet calls."""

import asyncio
import contextlib
import threading
from pathlib import Path

from grpclib.client import Channel, UnaryUnaryMethod

from cluster import NODE
from gpuwarden.sim.kubelet import RawCodec, field, serving
from rigs.plugin_host import fields_of

DRIVER = "gpu.nvidia.com"
DRA_API = "/apis/resource.k8s.io/v1"
_KUBELET = Path("/var/lib/kubelet")


def unary(answer):
    async def method(stream):
        await stream.send_message(answer(await stream.recv_message()))

    return method


@contextlib.contextmanager
def running(plugin):
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    asyncio.run_coroutine_threadsafe(plugin.start(stack), loop).result(30)
    try:
        yield plugin
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result(30)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class DraDriver:
    """Like NVIDIA's with dynamic MIG, it makes a slice at prepare and publishes no UUID for it.

    GPU 0 has room for two slices under NVIDIA's names. GPU 1 has two devices whose names say
    nothing: one with a UUID in the ResourceSlice, and one whose UUID goes in the claim's status.
    GPU 2 is offered whole, so a test must not take it from a device plugin too.
    """

    def __init__(self, cluster, machine):
        self._cluster, self._machine = cluster, machine
        self._prepared = {}
        self.registered = threading.Event()
        minor = self._gpu(0)["minor"]
        self._dynamic = {f"gpu-{minor}-mig-1g10gb-19-{start}": (0, start) for start in (2, 5)}
        self._dynamic["reported"] = (1, 1)
        machine.add_slice("1", "1g.10gb", 0)

    async def start(self, stack):
        socket = _KUBELET / "plugins" / DRIVER / "dra.sock"
        socket.parent.mkdir(parents=True, exist_ok=True)
        service = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/"
        work = {
            service + "NodePrepareResources": unary(self._for_each_claim(self._prepare)),
            service + "NodeUnprepareResources": unary(self._for_each_claim(self._unprepare)),
        }
        info = field(1, "DRAPlugin") + field(2, DRIVER) + field(3, str(socket))
        info += field(4, "v1.DRAPlugin")
        registration = {
            "/pluginregistration.Registration/GetInfo": unary(lambda _: info),
            "/pluginregistration.Registration/NotifyRegistrationStatus": unary(self._registered),
        }
        await stack.enter_async_context(serving(socket, work))
        registry = _KUBELET / "plugins_registry" / f"{DRIVER}-reg.sock"
        await stack.enter_async_context(serving(registry, registration))

    def publish(self):
        """Publish the devices. Repeat it after a start of the kubelet, which deletes them."""
        self._cluster.call("DELETE", f"{DRA_API}/resourceslices")
        devices = self._devices()
        spec = {
            "driver": DRIVER,
            "nodeName": NODE,
            "pool": {"name": NODE, "generation": 1, "resourceSliceCount": 1},
            "devices": [
                {"name": name, "attributes": {key: {"string": text} for key, text in facts.items()}}
                for name, facts in devices.items()
            ],
        }
        body = {"metadata": {"generateName": "gpus-"}, "spec": spec}
        self._cluster.call("POST", f"{DRA_API}/resourceslices", body)

    def slice_at(self, gpu, start):
        return next((each for each in self._gpu(gpu)["slices"] if each["start"] == start), None)

    def slice_for(self, pod):
        """The simulated slice that the driver made for a pod's claim."""
        claim = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
        return self.slice_at(*self._dynamic[self._prepared[claim]])

    def _devices(self):
        devices = {
            name: {"kind": "named" if gpu == 0 else name, "parentUUID": self._gpu(gpu)["uuid"]}
            for name, (gpu, _) in self._dynamic.items()
        }
        devices["published"] = {"kind": "published", "uuid": self.slice_at(1, 0)["uuid"]}
        devices[f"gpu-{self._gpu(2)['minor']}"] = {"kind": "whole", "uuid": self._gpu(2)["uuid"]}
        return devices

    def _registered(self, _status):
        self.registered.set()
        return b""

    def _gpu(self, index):
        return self._machine.describe()["gpus"][index]

    def _for_each_claim(self, act):
        def answer(request):
            entries = []
            for claim in map(fields_of, fields_of(request)[1]):
                namespace, uid, name = (claim[number][0].decode() for number in (1, 2, 3))
                entries.append(field(1, uid) + field(2, act(namespace, name)))
            return field(1, *entries)

        return answer

    def _prepare(self, namespace, name):
        path = f"{DRA_API}/namespaces/{namespace}/resourceclaims/{name}"
        (result,) = self._cluster.call("GET", path)["status"]["allocation"]["devices"]["results"]
        device = result["device"]
        if device in self._dynamic and name not in self._prepared:
            gpu, start = self._dynamic[device]
            self._machine.add_slice(str(gpu), "1g.10gb", start)
            self._prepared[name] = device
        if device == "reported":
            data = {"migUUID": self.slice_at(1, 1)["uuid"], "parentUUID": self._gpu(1)["uuid"]}
            entry = {"driver": DRIVER, "pool": NODE, "device": device, "data": data}
            self._cluster.call("PATCH", f"{path}/status", {"status": {"devices": [entry]}})
        return field(1, field(2, NODE) + field(3, device))

    def _unprepare(self, _namespace, name):
        if name in self._prepared:
            gpu, start = self._dynamic[self._prepared.pop(name)]
            self._machine.remove_slice(str(gpu), start)
        return b""


class WholeGpuDraDriver(DraDriver):
    """Offers each GPU whole."""

    def __init__(self, cluster, machine):
        self._cluster, self._machine = cluster, machine
        self._prepared, self._dynamic = {}, {}
        self.registered = threading.Event()

    def remove(self):
        """Leave no sign of a DRA driver for later tests."""
        (_KUBELET / "plugins_registry" / f"{DRIVER}-reg.sock").unlink(missing_ok=True)
        (_KUBELET / "plugins" / DRIVER / "dra.sock").unlink(missing_ok=True)
        self._cluster.call("DELETE", f"{DRA_API}/resourceslices")

    def _devices(self):
        gpus = self._machine.describe()["gpus"]
        return {f"gpu-{gpu['minor']}": {"uuid": gpu["uuid"]} for gpu in gpus}


class DevicePlugin:
    def __init__(self, resource, ids):
        self._resource, self._ids = resource, ids

    def allocate(self, request):
        return field(1, *(b"" for _ in fields_of(request)[1]))

    async def start(self, stack):
        async def list_and_watch(stream):
            devices = (field(1, each) + field(2, "Healthy") for each in self._ids)
            await stream.send_message(field(1, *devices))
            await asyncio.Event().wait()

        folder, endpoint = _KUBELET / "device-plugins", self._resource.replace("/", "-") + ".sock"
        methods = {
            "/v1beta1.DevicePlugin/GetDevicePluginOptions": unary(lambda _: b""),
            "/v1beta1.DevicePlugin/ListAndWatch": list_and_watch,
            "/v1beta1.DevicePlugin/Allocate": unary(self.allocate),
        }
        await stack.enter_async_context(serving(folder / endpoint, methods))
        async with Channel(path=str(folder / "kubelet.sock"), codec=RawCodec()) as channel:
            register = UnaryUnaryMethod(channel, "/v1beta1.Registration/Register", bytes, bytes)
            await register(field(1, "v1beta1") + field(2, endpoint) + field(3, self._resource))
