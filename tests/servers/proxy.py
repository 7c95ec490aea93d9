"""A loopback TCP proxy that loses replies."""

import socket
import socketserver
import threading
from contextlib import suppress

from toolbus.local.node import Service
from toolbus.local.ports import HOST, free_port


class Proxy(Service):
    """Stands before the server on `port`. Clients of Kafka, Sentinel and Cluster would go round it."""

    def __init__(self, port):
        self.port = free_port()
        self.url = f"redis://{HOST}:{self.port}"
        self.dropped = 0
        self._target = (HOST, port)
        self._marker = None
        self._sockets = set()
        self._lock = threading.Lock()

    def start(self):
        self._server = Server((HOST, self.port), lambda client, *_: self._serve(client))
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        self.cut()

    def drop_next_reply(self, containing=b""):
        """Pass on the next request that holds these bytes, then cut its connection instead of replying."""
        with self._lock:
            self._marker = containing

    def cut(self):
        """Break every open connection. New ones work."""
        with self._lock:
            hang_up(*self._sockets)

    def _serve(self, client):
        with suppress(OSError), socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._sockets |= {client, server}
            doomed = threading.Event()
            replies = threading.Thread(target=self._pass_replies, args=(server, client, doomed), daemon=True)
            replies.start()
            self._pass_requests(client, server, doomed)
            replies.join()
            with self._lock:
                self._sockets -= {client, server}

    def _pass_requests(self, client, server, doomed):
        with suppress(OSError):
            while data := client.recv(65536):
                with self._lock:
                    if self._marker is not None and self._marker in data:
                        self._marker = None
                        doomed.set()
                server.sendall(data)
        hang_up(client, server)

    def _pass_replies(self, server, client, doomed):
        with suppress(OSError):
            while data := server.recv(65536):
                if doomed.is_set():
                    with self._lock:
                        self.dropped += 1
                    break
                client.sendall(data)
        hang_up(client, server)


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128


def hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
