"""A snapshot's copy between two processes over loopback, beside plain sockets."""

import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.common import Targets
from failslow.node.snapshots.receiver import Receiver
from failslow.node.snapshots.sender import STREAMS, Sender, Throttle
from failslow.protocol.snapshots import Part
from failslow.storage import snapshots
from failslow.system.background import Background

RANKS, PART_BYTES, REPEATS, LEAST_SHARE = 4, 256 << 20, 7, 0.7


def take_plainly(server: socket.socket, into: memoryview) -> None:
    with server.accept()[0] as line:
        while into:
            into = into[line.recv_into(into) :]
        line.send(b"k")


def send_plainly(port: int, data: bytes) -> None:
    with socket.create_connection(("127.0.0.1", port)) as line:
        line.sendall(data)
        line.recv(1)


def other_node(folder: Path, pipe: Connection) -> None:
    receiver, server = Receiver(folder, True, lambda: None), socket.create_server(("127.0.0.1", 0))
    receiver.key = "key"
    threads = [(Background("plain"), memoryview(bytearray(PART_BYTES))) for _ in range(RANKS)]
    pipe.send((receiver.port, server.getsockname()[1]))
    while pipe.recv():
        for thread, memory in threads:
            thread.submit(lambda memory=memory: take_plainly(server, memory))


def main() -> None:
    assert RANKS == STREAMS, "plain sockets get as many streams"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        pipe, theirs = multiprocessing.Pipe()
        peer = multiprocessing.Process(target=other_node, args=(Path(scratch, "peer"), theirs))
        peer.start()
        copy_port, plain_port = pipe.recv()
        data = [os.urandom(PART_BYTES) for _ in range(RANKS)]
        paths = [snapshots.places(Path(scratch), rank)[0] for rank in range(RANKS)]
        for path, content in zip(paths, data, strict=True):
            path.write_bytes(content)
        sender, threads = Sender(Throttle(1e12)), [Background("plain") for _ in data]
        ours, plain = [], []
        # The first two rounds get the memory, as a job does once.
        for step in range(REPEATS + 2):
            parts = {}
            for rank, path in enumerate(paths):
                sizes = {"size": PART_BYTES, "unique_bytes": PART_BYTES}
                parts[rank] = (path, Part(snapshot=(1, step), rank=rank, world_size=RANKS, **sizes))
                snapshots.describe(*parts[rank])
            began = time.monotonic()
            sender.send(parts, ("127.0.0.1", copy_port), "key")
            ours.append(RANKS * PART_BYTES / (time.monotonic() - began) / 1e9)
            pipe.send(True)
            began = time.monotonic()
            pairs = zip(threads, data, strict=True)
            for sent in [t.submit(lambda d=d: send_plainly(plain_port, d)) for t, d in pairs]:
                sent.result()
            plain.append(RANKS * PART_BYTES / (time.monotonic() - began) / 1e9)
        pipe.send(False)
        peer.join()
    copy, sockets = statistics.median(ours[2:]), statistics.median(plain[2:])
    with Targets() as targets:
        targets.check(
            copy >= LEAST_SHARE * sockets,
            f"a copy reaches {copy:.2f} GB/s, {copy / sockets:.0%} of plain sockets' "
            f"{sockets:.2f} (at least 70%)",
        )


if __name__ == "__main__":
    main()
