"""An OTLP receiver, which reads what it is sent with OpenTelemetry's own message classes."""

import contextlib
import gzip
import http.server
import threading
import types

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def plain(attributes):
    def value(any):
        found = getattr(any, any.WhichOneof("value"))
        return [value(item) for item in found.values] if any.HasField("array_value") else found

    return {pair.key: value(pair.value) for pair in attributes}


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        seen, body = self.server.seen, self.rfile.read(int(self.headers["content-length"]))
        body = gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body
        status = seen.statuses.pop(0) if seen.statuses else 200
        seen.posts.append((self.path, self.headers, body))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            seen.resource = plain(group.resource.attributes)
            if status == 200:
                seen.spans += [span for scope in group.scope_spans for span in scope.spans]
        self.send_response(status)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def open_collector(tls=None):
    """Gives what it has seen. It answers with any `statuses` first, and then with 200."""
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.seen = types.SimpleNamespace(url=url, posts=[], spans=[], statuses=[], resource={})
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.seen
        finally:
            server.shutdown()
