"""Each sink, behind the retries and parking that the forwarder gives it."""

import asyncio
import errno
import json
import os
import socket
import ssl
import sys
import time
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest

from tests.audit.logs import HOSTILE, Log, event
from tests.audit.receivers import POISON, RSYSLOGD, Bulk, Hec, free_port, rsyslog
from tests.audit.sending import LOG, items, send, sink_of
from tests.fleet import until
from toolbus_consumers.batches import check_record
from toolbus_consumers.files import verify_files
from toolbus_consumers.sinks import Busy, SinkError, elastic, splunk, syslog
from toolbus_schemas.settings import SettingsError

needs_rsyslog = pytest.mark.skipif(not RSYSLOGD, reason="needs rsyslogd: Debian's rsyslog and rsyslog-gnutls")
HTTP = {
    "splunk": lambda **options: Hec(**options),
    "splunk with acks": lambda **options: Hec(acks=True, **options),
    "elasticsearch": lambda **options: Bulk(**options),
}


@pytest.fixture(params=HTTP)
def server(request):
    with HTTP[request.param]() as server:
        yield server


def to(server, **settings):
    name, token = ("splunk", Hec.token) if isinstance(server, Hec) else ("elasticsearch", Bulk.key)
    return sink_of(name, **{"url": server.url, "token": token} | settings)


def calls(events):
    return [one["call_id"] for one in events]


def parked(folder):
    return [json.loads(line) for path in folder.glob("*.refused.*") for line in path.read_text().splitlines()]


async def test_a_busy_server_gets_everything_later(server, tmp_path):
    events = [event(), event(tool=HOSTILE)]
    server.faults += [429, 503, 500, 429]
    await send(to(server), events, tmp_path)
    assert server.calls() == calls(events) and not server.faults
    assert server.events[1]["api"]["operation"] == HOSTILE


async def test_one_event_is_parked_and_the_rest_go_on(server, tmp_path):
    events = [event(), event(tool=POISON), event(), event(tool=POISON), event()]
    await send(to(server), events, tmp_path)
    assert set(server.calls()) == set(calls(events[::2]))
    entries = parked(tmp_path)
    assert [json.loads(entry["event"])["api"]["request"]["uid"] for entry in entries] == calls(events[1::2])
    assert all("parsing" in entry["reason"] or "format" in entry["reason"] for entry in entries)
    assert [alert["unmapped"]["where"] for alert in server.alerts()] == [f"event {e['id']}" for e in entries]


async def test_no_run_of_refused_events_stops_it(tmp_path):
    with Bulk() as server:
        await send(to(server), [event(tool=POISON) for _ in range(300)], tmp_path)
    assert len(parked(tmp_path)) == len(server.alerts()) == 300


@pytest.mark.parametrize("acks", [False, True])
async def test_bad_events_make_splunk_store_no_other_more_than_twice(acks, tmp_path):
    good = [event() for _ in range(5)]
    with Hec(acks=acks) as server:
        await send(to(server), [one for each in good for one in (each, event(tool=POISON))], tmp_path)
    stored = Counter(server.calls())
    assert list(stored) == calls(good) and max(stored.values()) == 2 and len(parked(tmp_path)) == 5


async def test_a_token_in_the_reason_for_one_event_is_not_repeated():
    said = "the-token\x1b[2J"
    bulk = [{"create": {"status": status, "error": {"type": "x", "reason": said}}} for status in (400, 429)]
    with Bulk() as indexer, Hec() as hec:
        indexer.serve = lambda *_: (200, {"items": bulk})
        hec.serve = lambda *_: (400, {"text": said, "code": 6, "invalid-event-number": 0})
        for server in (indexer, hec):
            sink = to(server, token="the-token")
            receipt = await sink.send(items(sink, [event(), event()]))
            await sink.close()
            reasons = receipt.refused[0][1] + receipt.busy
            assert "[redacted]" in reasons and "the-token" not in reasons and reasons.isprintable()


@pytest.mark.parametrize(("status", "error"), [(502, Busy), (400, SinkError)])
async def test_an_echoed_token_is_not_repeated(server, status, error):
    server.serve = lambda request, body: (status, {"got": request.headers["Authorization"]})
    sink = to(server, token="the-token")
    with pytest.raises(error, match=r"got.*\[redacted]") as raised:
        await sink.send(items(sink, [event()]))
    await sink.close()
    assert "the-token" not in str(raised.value)


async def test_echoed_basic_credentials_are_not_repeated():
    with Bulk() as server:
        server.serve = lambda request, body: (502, {"got": request.headers["Authorization"]})
        sink = sink_of("elasticsearch", url=server.url, username="ann", password="pw")
        with pytest.raises(Busy, match=r'Basic \[redacted]"'):
            await sink.send(items(sink, [event()]))
        await sink.close()


async def test_an_odd_bulk_answer_is_neither_a_crash_nor_an_acceptance():
    with Bulk() as server:
        sink = to(server)
        server.serve = lambda *_: (200, {"items": [{"create": {"status": 503, "error": "busy"}}]})
        assert len((await sink.send(items(sink, [event()]))).again) == 1
        server.serve = lambda *_: (200, {"items": [{"index": {"status": 201}}]})
        with pytest.raises(SinkError):
            await sink.send(items(sink, [event()]))
        await sink.close()


async def test_a_request_that_is_too_large_is_split(server, tmp_path):
    server.limit = 3000
    events = [event(), event(args="x" * 4000), *(event() for _ in range(5))]
    await send(to(server), events, tmp_path)
    assert server.calls() == calls([events[0], *events[2:]])
    assert [entry["reason"] for entry in parked(tmp_path)] == ["larger than the sink takes"]


async def test_a_bad_token_stops_it(server, tmp_path):
    with pytest.raises(SinkError, match=r"Invalid token|unable to authenticate") as raised:
        await send(to(server, token="wrong-secret"), [event()], tmp_path)
    assert "wrong-secret" not in str(raised.value) and not parked(tmp_path)


@pytest.mark.parametrize("kind", ["splunk", "elasticsearch"])
async def test_tls_is_verified(kind, tls, tmp_path):
    with HTTP[kind](tls=tls.server) as server:
        with pytest.raises(SinkError, match=r"not trusted.*TOOLBUS_SINK_CA_FILE"):
            await send(to(server), [event()], tmp_path)
        await send(to(server, ca_file=tls.ca), [event()], tmp_path)
        assert len(server.events) == 1


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_tls_server_that_hangs_up_gets_a_hint(scheme, tls):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.ca)
    context.load_cert_chain(tls.certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    with Hec(tls=context) as server:
        sink = to(server, url=server.url.replace("https", scheme), ca_file=tls.ca)
        with pytest.raises(Busy, match="wants https:// or TOOLBUS_SINK_CERT_FILE"):
            await sink.send(items(sink, [event()]))
        await sink.close()


async def test_a_redirect_shows_where_it_leads(server, tmp_path, monkeypatch):
    async def redirect(*_):
        return httpx.Response(308, headers={"Location": "https://127.0.0.1:1/moved"})

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", redirect)
    with pytest.raises(SinkError, match=r"308.*a redirect to https://127.0.0.1:1/moved"):
        await send(to(server), [event()], tmp_path)


@pytest.mark.parametrize("scheme", ["socks5", "ftp"])
def test_an_unusable_proxy_is_a_wrong_setting(scheme, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("all_proxy", f"{scheme}://ann:secret@127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(SettingsError, match="ALL_PROXY") as raised:
        sink_of("splunk", url="https://127.0.0.1:1", token="t")
    assert "secret" not in str(raised.value)


async def test_a_wrong_splunk_index_is_not_taken_for_a_bad_event(tmp_path):
    with Hec() as server, pytest.raises(SinkError, match="Incorrect index"):
        await send(to(server, index="nowhere"), [event()], tmp_path)
    assert not parked(tmp_path)


async def test_splunk_gets_again_what_it_never_acknowledged(tmp_path):
    with Hec(acks=True) as server:
        server.indexing = False
        sink = to(server, url=f"{server.url}/services/collector/event", ack_seconds=0.3)
        sending = asyncio.create_task(send(sink, [event()], tmp_path))
        await until(lambda: server.waiting)
        server.restart()
        assert not sending.done()
        server.indexing = True
        await sending
        assert server.calls()


async def test_an_odd_acknowledgment_is_neither_a_crash_nor_an_acceptance(monkeypatch):
    with Hec(acks=True) as server:
        monkeypatch.setattr(server, "serve", lambda *_: (200, {"code": 0, "ackId": 0, "acks": None}))
        sink = to(server, ack_seconds=0.1)
        with pytest.raises(Busy, match="not acknowledged"):
            await sink.send(items(sink, [event()]))
        await sink.close()


async def test_an_acknowledgment_for_other_events_is_not_believed():
    with Hec(acks=True) as server:
        server.indexing, serve = False, server.serve
        sink, first = to(server), event()
        lost = asyncio.create_task(sink.send(items(sink, [first])))
        await until(lambda: server.waiting)
        server.restart()

        # The next delivery is taken under the same number, and its answer is lost.
        server.serve = lambda *request: (
            (504, serve(*request)) if request[0].path.endswith("event") else serve(*request)
        )
        with pytest.raises(Busy):
            await sink.send(items(sink, [event()]))
        server.indexing, asked = True, server.requests
        await until(lambda: lost.done() or server.requests >= asked + 2)
        assert not lost.done()
        lost.cancel()
        await asyncio.wait([lost])
        await sink.close()


async def test_a_channel_is_used_again_unless_its_delivery_failed():
    with Hec(acks=True) as server:
        answer, channels = server.answer, []

        def noting(request, body):
            if request.path.endswith("event"):
                channels.append(request.headers["X-Splunk-Request-Channel"])
            return answer(request, body)

        server.answer, sink = noting, to(server)
        for faults in ([], [504], []):
            server.faults += faults
            with suppress(Busy):
                await sink.send(items(sink, [event()]))
        await sink.close()
    assert channels[0] == channels[1] != channels[2]


async def test_acknowledgments_that_cannot_be_asked_for_are_reported_with_the_cause(monkeypatch, caplog):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(splunk, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def serve(request, _):
        if request.path.endswith("event"):
            return 200, {"code": 0, "ackId": 0}
        clock.now += 200
        return 503, {"text": "Server is busy"}

    with Hec() as server:
        server.serve, sink = serve, to(server)
        with pytest.raises(Busy, match=r"within 300 s.*503.*Server is busy"):
            await sink.send(items(sink, [event()]))
        await sink.close()
    assert "Server is busy" in caplog.text


@pytest.mark.parametrize("fault", [(403, "cluster_block_exception"), (400, "index_closed_exception")])
@pytest.mark.parametrize("days", [-7, 0.99])
async def test_an_event_that_another_days_index_refuses_goes_to_todays(fault, days, tmp_path, monkeypatch):
    noon = 1_900_022_400 + 43_200
    monkeypatch.setattr(
        elastic, "time", SimpleNamespace(time=lambda: noon, strftime=time.strftime, gmtime=time.gmtime)
    )
    events = [event(time=noon * 1000, sent_at=int(noon + ahead * 86400) * 1000) for ahead in (days, 0)]
    with Bulk() as server:
        server.shut = {"f-audit-2030.03.11": fault, "f-audit-2030.03.19": fault}
        await send(to(server), events, tmp_path)
        assert sorted(server.calls()) == calls(events) and not parked(tmp_path)
        assert {name.partition("/")[0] for name in server.ids} == {"f-audit-2030.03.18"}


async def test_only_the_failed_items_of_a_bulk_are_sent_again(tmp_path):
    events = [event() for _ in range(4)]
    with Bulk() as server:
        server.item_faults += [None, (429, "es_rejected_execution_exception"), (503, "unavailable_shards")]
        await send(to(server), [*events, events[0]], tmp_path)
        assert server.calls() == calls(events[index] for index in (0, 3, 1, 2))


@pytest.mark.parametrize(
    "fault",
    [
        (404, "index_not_found_exception"),
        (400, "index_closed_exception"),
        (403, "security_exception"),
        (400, "strict_dynamic_mapping_exception"),
    ],
)
async def test_an_index_that_takes_nothing_stops_it(fault, tmp_path):
    with Bulk() as server, pytest.raises(SinkError, match=fault[1]):
        server.item_faults += [fault] * 4
        await send(to(server), [event(), event()], tmp_path)
    assert not parked(tmp_path)


async def test_nothing_is_dropped_when_it_cannot_be_parked(tmp_path):
    (tmp_path / "file").touch()
    with Bulk() as server, pytest.raises(SinkError, match="TOOLBUS_SINK_PARKED_FOLDER"):
        await send(to(server), [event(tool=POISON)], tmp_path / "file")


@needs_rsyslog
@pytest.mark.parametrize("scheme", ["tcp", "tls"])
async def test_rsyslog_gets_one_message_for_each_event_once_it_is_up(scheme, tls, tmp_path):
    port, texts = free_port(), [name for name, value in event().items() if isinstance(value, str)]
    largest = event(**dict.fromkeys(texts, "\U0001f600" * 999), resources=["x" * 999])
    events = [event(time=1_900_000_000_007), event(tool=HOSTILE, decision="deny"), largest]
    sink = sink_of("syslog", url=f"{scheme}://127.0.0.1:{port}", ca_file=tls.ca)
    with pytest.raises(Busy):
        await sink.send(items(sink, events))
    with rsyslog(tmp_path, port, *([tls.ca, tls.certificate] if scheme == "tls" else [])) as output:
        sent = items(sink, events)
        assert not (await sink.send(sent)).refused
        await until(lambda: output.read_bytes().count(b"\n") >= 3)
        lines = [line.split(b" ", 4) for line in output.read_bytes().splitlines()]
    assert [line[4] for line in lines] == [item.body for item in sent]
    assert lines[0][:4] == [b"13", b"6", b"2030-03-17T17:46:40.007Z", b"toolbus"] and lines[1][1] == b"4"


@needs_rsyslog
async def test_rsyslog_with_mutual_tls(tls, tmp_path):
    url = f"tls://127.0.0.1:{(port := free_port())}"
    with rsyslog(tmp_path, port, tls.ca, tls.certificate, client_certificates=True) as output:
        with pytest.raises(SinkError, match="not trusted"):
            await send(sink_of("syslog", url=url), [event()], tmp_path)
        # Under TLS 1.3 the client's handshake succeeds before the receiver turns it away.
        for sink in (sink_of("syslog", url=url, ca_file=tls.ca), sink_of("syslog", url="tcp" + url[3:])):
            for _ in range(10):
                with pytest.raises(Busy):
                    await sink.send(items(sink, [event()]))
        sink = sink_of("syslog", url=url, ca_file=tls.ca, cert_file=tls.certificate, format="OCSF")
        await send(sink, [event(user="ann")], tmp_path)
        await until(output.read_bytes)
        assert json.loads(output.read_text().split(" ", 4)[4])["actor"]["user"]["uid"] == "ann"


@pytest.mark.parametrize("padding", ["\U0001f600", "\x00", '"\x7fé'])
async def test_no_padding_keeps_an_ocsf_event_from_syslog(padding):
    texts = [name for name, value in event().items() if isinstance(value, str)]
    largest = event(**dict.fromkeys(texts, padding * 5000), resources=[padding * 999] * 99)
    padded = event(args=padding * 2000, run="r" * 256)
    sink = sink_of("syslog", url="tcp://127.0.0.1:1", format="ocsf")
    sink._transmit, sink._host = lambda _: None, b"h" * 64
    sent = items(sink, [padded, largest])
    assert not (await sink.send(sent)).refused
    document = json.loads(sent[0].body)
    assert document["metadata"]["is_truncated"] and document["unmapped"]["run"] == padded["run"]
    assert document["unmapped"]["args"].startswith(padding * 100)


async def test_a_syslog_receiver_that_times_out_gets_less_at_once(tmp_path):
    sink, read = sink_of("syslog", url="tcp://127.0.0.1:1"), []

    def transmit(data):
        if data.count(b" toolbus - audit - ") > 2:
            raise TimeoutError
        read.append(data.count(b" toolbus - audit - "))

    sink._transmit = transmit
    await send(sink, [event() for _ in range(7)], tmp_path)
    assert read == [1, 2, 2, 2]


async def test_a_syslog_receiver_that_dies_before_reading_is_noticed():
    with socket.create_server(("127.0.0.1", 0)) as server:
        sink = sink_of("syslog", url=f"tcp://127.0.0.1:{server.getsockname()[1]}")
        sending = asyncio.create_task(sink.send(items(sink, [event()])))
        connection, _ = await asyncio.to_thread(server.accept)
        await asyncio.to_thread(connection.recv, 10)
        connection.close()
        with pytest.raises(Busy):
            await sending


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux reports a closing connection")
def test_a_reset_that_comes_well_after_the_receivers_close_is_noticed(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
    ):
        # A full window keeps data unacknowledged, as a slow link does. The reset comes once the sender waits.
        with suppress(BlockingIOError):
            while True:
                sender.send(bytes(65536), socket.MSG_DONTWAIT)
        receiver.shutdown(socket.SHUT_WR)
        clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: receiver.close())
        monkeypatch.setattr(syslog, "time", clock)
        with pytest.raises(OSError, match="hung up early"):
            syslog._await_close(sender)


async def test_files_rotate_and_verify(tmp_path):
    log, sink = Log(), sink_of("file", folder=tmp_path / "new", file_bytes=8000)
    for value in log.chain(6, closed=True):
        seal, events, _ = check_record(value, "", log.keys, "f")
        await sink.send(sink.format.batch(seal, events))
    paths = list((tmp_path / "new").iterdir())
    report = verify_files(paths, log.keys, whole=True)
    assert len(paths) > 2 and report.ok and report.events == 18 and report.chains[0].closed
    assert not any(path.stat().st_mode & 0o007 for path in paths)


async def test_a_full_disk_means_waiting_and_leaves_no_half_line(tmp_path, monkeypatch):
    sink, write = sink_of("file", folder=tmp_path), os.write

    def fill(descriptor, data):
        write(descriptor, data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(Busy, match="No space"):
        patch.setattr(os, "write", fill)
        await sink.send(items(sink, [event()]))
    await sink.send(items(sink, [event()]))
    assert [verify_files([path], LOG.keys).ok for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("splunk", {"url": "https://127.0.0.1"}, "TOOLBUS_SINK_TOKEN is not set"),
        ("splunk", {"token": "t"}, "TOOLBUS_SINK_URL is not set"),
        ("splunk", {"token": "Splunk secret"}, "the token alone"),
        ("opensearch", {"url": "https://u:secret@127.0.0.1"}, "no password"),
        ("opensearch", {"url": "127.0.0.1:9200"}, "https://host:port"),
        ("opensearch", {"index": 'A"'}, "TOOLBUS_SINK_INDEX"),
        ("opensearch", {"username": "u"}, "TOOLBUS_SINK_PASSWORD"),
        ("syslog", {"url": "udp://127.0.0.1"}, "tls://host:port"),
        ("syslog", {"url": "tls://127.0.0.1", "ca_file": __file__}, "PEM"),
        ("file", {}, "TOOLBUS_SINK_FOLDER is not set"),
        ("file", {"format": "cef"}, "only ocsf"),
    ],
)
def test_bad_settings_name_the_cause(name, settings, cause):
    with pytest.raises(SettingsError, match=cause) as raised:
        sink_of(name, **settings)
    assert "secret" not in str(raised.value)
