"""Looking into a folder of rings."""

import time

from failslow.probe.communicators import CommunicatorTable
from failslow.probe.monitor import CallMonitor
from failslow.probe.reader import RingReader


def records(folder, rank):
    """Takes all of a rank's records, those of failed calls too."""
    (path,) = folder.glob(f"rank{rank}-*.ring")
    return RingReader.open(path).drain()


def communicators(folder, topology):
    table = CommunicatorTable(topology)
    table.add(CallMonitor(folder).new_memberships())
    return table.communicators


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
