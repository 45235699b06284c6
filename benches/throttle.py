"""A bucket on loopback, which can be as distant as S3: a rate for each connection, and a delay.

The bytes go from socket to socket inside the kernel, so that it takes little of the CPU.
"""

import contextlib
import fcntl
import multiprocessing
import os
import socket
import threading
import time

from support.s3_server import running_server

PIECE, RATE, DELAY = 1 << 20, 90e6, 0.020
DISTANT = "distant bucket"


@contextlib.contextmanager
def bucket(folder, is_distant):
    """Points this process, and those that it starts, at a new server."""
    with running_server(folder) as server, throttled(server.port, RATE, DELAY) as endpoint:
        os.environ.update(
            server.variables(), **{"AWS_ENDPOINT_URL": endpoint} if is_distant else {}
        )
        yield


@contextlib.contextmanager
def throttled(port, bytes_per_second, delay):
    """Yields the endpoint of a proxy, in a process of its own, to that port."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        arguments = (listener, port, bytes_per_second, delay)
        process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


def _serve(listener, *settings):
    while True:
        client, _ = listener.accept()
        threading.Thread(target=_connect, args=(client, *settings)).start()


def _connect(client, port, rate, delay):
    def delay_a_reply():
        if asked.is_set():
            asked.clear()
            time.sleep(delay)

    asked = threading.Event()
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        up = threading.Thread(target=_pump, args=(client, server, rate, asked.set))
        up.start()
        _pump(server, client, rate, delay_a_reply)
        up.join()


def _pump(source, sink, rate, before_each_piece):
    out, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, PIECE)
    due = 0
    with contextlib.suppress(OSError):
        while left := os.splice(source.fileno(), into, PIECE):
            before_each_piece()
            # A sleep that ran over is made up for, but an idle connection earns one piece at most.
            due = max(due, time.monotonic() - PIECE / rate) + left / rate
            time.sleep(max(0, due - time.monotonic()))
            while left:
                left -= os.splice(out, sink.fileno(), left)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)
