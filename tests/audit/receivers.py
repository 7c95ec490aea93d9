"""Local servers that keep the documented contracts of Splunk HEC and of the bulk API, and a real rsyslog."""

import os
import shutil
import socket
import threading
import time
from collections import defaultdict, deque
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import orjson

from toolbus.local.process import Child, failure

POISON = "a tool that the sink refuses"
RSYSLOGD = shutil.which("rsyslogd", path=f"{os.environ['PATH']}:/usr/sbin")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(length := int(self.headers["Content-Length"]))
        if len(body) < length:  # its sender was killed
            self.close_connection = True
            return
        with self.server.lock:
            status, answer = self.server.answer(self, body)
        data = orjson.dumps(answer)
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    """`faults` are the statuses of the next answers. `keep` is given each event that is stored."""

    request_queue_size = 64

    def __init__(self, tls=None, keep=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.events = []
        self.keep = keep or self.events.append
        self.faults = deque()
        self.down = False
        self.limit = 1_000_000
        self.requests = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed on purpose."""

    def answer(self, request, body):
        self.requests += 1
        if self.down or self.faults:
            status = 503 if self.down else self.faults.popleft()
            return status, {"text": "Server is busy", "code": 26 if status == 429 else 9}
        return (413, {}) if len(body) > self.limit else self.serve(request, body)

    def calls(self):
        return [event["api"]["request"]["uid"] for event in self.events if event["class_uid"] == 6003]

    def alerts(self):
        return [event for event in self.events if event["class_uid"] == 2004]


class Hec(Receiver):
    token = "0a1b2c3d-token"

    def __init__(self, acks=False, **options):
        super().__init__(**options)
        self.acks, self.indexing = acks, True
        self.waiting = {}  # taken, but lost if the indexer fails
        self._ack_ids = defaultdict(count)  # each channel has its own

    def restart(self):
        with self.lock:
            self.waiting.clear()
            self._ack_ids.clear()

    def serve(self, request, body):
        channel = request.headers["X-Splunk-Request-Channel"]
        if request.headers["Authorization"] != f"Splunk {self.token}":
            return 403, {"text": "Invalid token", "code": 4}
        if self.acks and not channel:
            return 400, {"text": "Data channel is missing", "code": 10}
        if request.path == "/services/collector/ack":
            return 200, {"acks": {str(ack): self._index(channel, ack) for ack in orjson.loads(body)["acks"]}}
        if request.path != "/services/collector/event":
            return 404, {"text": "The requested URL was not found on this server.", "code": 404}
        taken, status, answer = [], 200, {"text": "Success", "code": 0}
        for number, line in enumerate(body.splitlines()):
            entry = orjson.loads(line)
            assert abs(entry["time"] * 1000 - entry["event"]["time"]) < 1
            if entry.get("index", "main") != "main":
                status, answer = 400, {"text": "Incorrect index", "code": 7, "invalid-event-number": number}
            elif POISON.encode() in line:
                status, answer = (
                    400,
                    {"text": "Invalid data format", "code": 6, "invalid-event-number": number},
                )
            if status != 200:
                break
            taken.append(entry["event"])
        if not self.acks or status != 200:
            for event in taken:
                self.keep(event)
        else:
            answer["ackId"] = next(self._ack_ids[channel])
            self.waiting[channel, answer["ackId"]] = taken
        return status, answer

    def _index(self, channel, ack):
        if not self.indexing or (channel, ack) not in self.waiting:
            return False
        for event in self.waiting.pop((channel, ack)):
            self.keep(event)
        return True


class Bulk(Receiver):
    key = "an-api-key"

    def __init__(self, **options):
        super().__init__(**options)
        self.ids = set()
        self.shut = {}  # the status and error type of all items of an index
        self.item_faults = deque()  # the status and error type of the next items; None accepts one

    def serve(self, request, body):
        if request.headers["Authorization"] != f"ApiKey {self.key}":
            return 401, {"error": {"type": "security_exception", "reason": "unable to authenticate"}}
        if request.command == "PUT":
            return 403, {"error": {"type": "security_exception", "reason": "unauthorized"}}
        assert body.endswith(b"\n") and request.headers["Content-Type"] == "application/x-ndjson"
        lines = body.splitlines()
        items = [self._create(*pair) for pair in zip(lines[::2], lines[1::2], strict=True)]
        return 200, {
            "errors": any("error" in item for item in items),
            "items": [{"create": i} for i in items],
        }

    def _create(self, action, source):
        target = orjson.loads(action)["create"]
        name = f"{target['_index']}/{target['_id']}"
        fault = self.item_faults.popleft() if self.item_faults else self.shut.get(target["_index"])
        if POISON.encode() in source:
            fault = 400, "document_parsing_exception"
        elif name in self.ids:
            fault = 409, "version_conflict_engine_exception"
        if fault:
            return {"status": fault[0], "error": {"type": fault[1], "reason": "as the test wants"}}
        self.ids.add(name)
        self.keep(orjson.loads(source))
        return {"status": 201}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def await_port(port, child):
    deadline = time.monotonic() + 120
    while child.wait(0.02) is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
    raise failure("The server did not start", child)


@contextmanager
def rsyslog(folder, port, ca=None, certificate=None, client_certificates=False):
    """Yields the file that gets a line for each message: facility, level, time, app and text."""
    keys = tls = ""
    if ca:
        keys = (
            f'defaultNetstreamDriverCAFile="{ca}" defaultNetstreamDriverCertFile="{certificate}" '
            f'defaultNetstreamDriverKeyFile="{certificate}"'
        )
        mode = "x509/certvalid" if client_certificates else "anon"
        tls = f'streamDriver.name="gtls" streamDriver.mode="1" streamDriver.authMode="{mode}"'
    output = folder / "messages"
    output.touch()
    (folder / "rsyslog.conf").write_text(f"""
        global(workDirectory="{folder}" net.enableDNS="off" {keys})
        module(load="imtcp" {tls})
        template(name="fields" type="string"
            string="%syslogfacility% %syslogseverity% %timereported:::date-rfc3339% %app-name% %msg%\\n")
        ruleset(name="audit") {{ action(type="omfile" file="{output}" template="fields") }}
        input(type="imtcp" address="127.0.0.1" port="{port}" ruleset="audit")
        action(type="omfile" file="{folder}/own.log")
    """)
    with closing(Child([RSYSLOGD, "-n", "-f", str(folder / "rsyslog.conf"), "-iNONE"], folder)) as child:
        await_port(port, child)
        yield output
