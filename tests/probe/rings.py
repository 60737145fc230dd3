"""Looking into a folder of rings."""

import time

from failslow.probe.communicators import Topology
from failslow.probe.monitor import CallMonitor
from failslow.probe.reader import RingReader


def records(folder, rank):
    """Takes all of a rank's records, those of failed calls too."""
    (path,) = folder.glob(f"rank{rank}-*.ring")
    return RingReader.open(path).drain()


def communicators(folder, layout):
    topology = Topology(layout)
    topology.add(CallMonitor(folder).new_memberships())
    return topology.communicators


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
