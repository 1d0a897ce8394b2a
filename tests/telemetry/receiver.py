"""receiver.py GRPC_ADDRESS HTTP_ADDRESS: an OTLP receiver that prints each request and item as a JSON line."""

import gzip
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

printing = threading.Lock()


def attributes(item):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in item.attributes}


def span(item):
    ids = {"trace": item.trace_id.hex(), "id": item.span_id.hex(), "parent": item.parent_span_id.hex()}
    seconds = (item.end_time_unix_nano - item.start_time_unix_nano) / 1e9
    return {"span": item.name, **ids, "seconds": seconds, "failed": item.status.code == 2, **attributes(item)}


def log(item):
    return {"log": item.body.string_value, "trace": item.trace_id.hex()}


def metric(item):
    kind = item.WhichOneof("data")
    points = getattr(item, kind).data_points
    value = (
        (lambda point: point.count)
        if kind == "histogram"
        else (lambda point: getattr(point, point.WhichOneof("value")))
    )
    return {"metric": item.name, "unit": item.unit, "points": [{"value": value(p), **attributes(p)} for p in points]}


SIGNALS = {
    "traces": (traces.ExportTraceServiceRequest, "trace.v1.TraceService", "spans", "spans", span),
    "logs": (logs.ExportLogsServiceRequest, "logs.v1.LogsService", "logs", "log_records", log),
    "metrics": (metrics.ExportMetricsServiceRequest, "metrics.v1.MetricsService", "metrics", "metrics", metric),
}


def take(signal, body, headers):
    with printing:
        print(json.dumps({"request": signal, "bytes": len(body), "team": headers.get("x-team")}), flush=True)
    request, _, group, items, describe = SIGNALS[signal]
    for resource in getattr(request.FromString(body), f"resource_{group}"):
        service = attributes(resource.resource)["service.name"]
        for scope in getattr(resource, f"scope_{group}"):
            for item in getattr(scope, items):
                with printing:
                    print(json.dumps({"service": service, **describe(item)}), flush=True)
    return b""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        take(self.path.removeprefix("/v1/"), body, self.headers)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


server = grpc.server(ThreadPoolExecutor(4))
for signal, (_, service, *_) in SIGNALS.items():
    export = grpc.unary_unary_rpc_method_handler(
        lambda body, call, signal=signal: take(signal, body, dict(call.invocation_metadata()))
    )
    name = f"opentelemetry.proto.collector.{service}"
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, {"Export": export})])
server.add_insecure_port(sys.argv[1])
server.start()
host, port = sys.argv[2].split(":")
http = ThreadingHTTPServer((host, int(port)), Handler)
print("ready", flush=True)
http.serve_forever()
