import threading
import time
from concurrent.futures import ThreadPoolExecutor

from megatron_patches.state import idle_time


class Clocks:
    """A trainer that computes until `busy_until`, and then waits."""

    def __init__(self, busy_until):
        self.now, self._busy_until = 0.0, busy_until
        self.pthread_getcpuclockid = time.pthread_getcpuclockid

    def monotonic(self):
        return self.now

    def clock_gettime(self, _):
        return min(self.now, self._busy_until)

    def sleep(self, seconds):
        self.now += seconds * 1.01


def test_work_waits_while_the_trainer_computes_and_no_longer(monkeypatch):
    monkeypatch.setattr(idle_time, "time", clocks := Clocks(busy_until=1))
    begun = []
    for _ in idle_time.IdleTime().during(range(4)):
        begun.append(clocks.now)
        clocks.now += 0.1
    assert begun[0] == 0 and 1 <= begun[1] < 1.02 and begun[3] - begun[1] < 0.201


def test_a_trainer_that_waits_for_the_work_gets_it():
    pieces = idle_time.IdleTime().during(range(5))
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(lambda: [n for n in pieces if not threading.Event().wait(0.006)])
        assert work.result(60) == [0, 1, 2, 3, 4]
