"""device_plugin.py RESOURCE UNITS: stands in for NVIDIA's device plugin under time-slicing, before a real kubelet.

It refuses a container more than one unit, as that does, and refuses every container while the file `broken` exists.
The few messages are encoded by hand, by the field numbers of the kubelet's deviceplugin/v1beta1/api.proto.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

SOCKETS = "unix:/var/lib/kubelet/device-plugins"
resource, units = sys.argv[1], int(sys.argv[2])


def field(number, value):
    assert len(value) < 128
    return bytes([number << 3 | 2, len(value)]) + value


def items(message):
    """Those of a message that has one field, which is repeated."""
    while message:
        end = 2 + message[1]
        yield message[2:end]
        message = message[end:]


def list_and_watch(_request, _context):
    yield b"".join(field(1, field(1, b"gpu::%d" % unit) + field(2, b"Healthy")) for unit in range(units))
    threading.Event().wait()


def allocate(request, context):
    if Path("broken").exists():
        context.abort(grpc.StatusCode.UNKNOWN, "the plugin is broken")
    counts = [len(list(items(container))) for container in items(request)]
    if max(counts) > 1:
        context.abort(grpc.StatusCode.UNKNOWN, f"one unit at most, and not {max(counts)}")
    return field(1, b"") * len(counts)


calls = {
    "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda _request, _context: b""),
    "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
    "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
}
server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", calls)])
server.add_insecure_port(f"{SOCKETS}/test.sock")
server.start()
kubelet = grpc.insecure_channel(f"{SOCKETS}/kubelet.sock", [("grpc.default_authority", "localhost")])
register = kubelet.unary_unary("/v1beta1.Registration/Register")
register(field(1, b"v1beta1") + field(2, b"test.sock") + field(3, resource.encode()), wait_for_ready=True)
server.wait_for_termination()
