"""A history stays with its host and GPU, whichever slot that has."""

import numpy as np
import pytest

from failslow.topology.layout import Topology
from failslow.topology.placement import Device
from tests.detect.simulator import Job


def seat(job, names, slow):
    """Restart with one device for each letter. `slow` is by letter."""
    job.devices = tuple(Device(name, "GPU") for name in names)
    job.slow = {slot: slow[name] for slot, name in enumerate(names) if name in slow}
    job.replan()


def started(topology=None, layer_times=True, **options):
    def without_layer_times(step):
        step.ranks["layer_ms"] = np.nan
        return step

    job = Job(topology or Topology(dp=4), spikes=0, **options)
    if not layer_times:
        job.edit = without_layer_times
    seat(job, "abcd", {})
    assert job.run(20) == []
    return job


def test_a_replaced_device_ends_its_episode_at_once_and_another_stays_named():
    job = started()
    seat(job, "abcd", {"b": 2, "d": 2})
    job.run(10)
    assert job.named() == [("compute", (1, 3))]
    seat(job, "aecd", {"d": 2})
    job.run(1)
    assert job.named() == [("compute", (3,))]


@pytest.mark.parametrize("layer_times", [True, False])
def test_a_newcomer_has_no_past_and_the_others_keep_theirs(layer_times):
    job = started(Topology(pp=2, dp=2), layer_times)
    seat(job, "aecd", {"e": 1.5, "d": 1.5})
    job.run(12)
    (episode,) = job.detector.open_episodes
    newcomer, veteran = episode.evidence
    assert episode.ranks == (1, 3)
    assert "has from the start" in newcomer and "it did before" in veteran


def test_a_slow_device_is_named_in_its_new_slot_at_once():
    job = started()
    seat(job, "abcd", {"b": 2})
    job.run(10)
    seat(job, "adcb", {"b": 2})
    job.run(1)
    assert job.named() == [("compute", (3,))]


def test_a_device_that_comes_back_is_compared_with_its_own_past():
    job = started()
    seat(job, "aecd", {})
    assert job.run(20) == []
    seat(job, "aecb", {"b": 1.5})
    job.run(10)
    (episode,) = job.detector.open_episodes
    assert episode.ranks == (3,) and "it did before" in episode.evidence[0]


def test_a_slow_link_leaves_with_one_of_its_ends():
    job = started(Topology(pp=4))
    job.slow_a_link(1, 2, 1.5)
    job.run(15)
    assert job.named() == [("link", (1, 2))]
    job.slow_links = {}
    seat(job, "aecd", {})
    job.run(1)
    assert job.named() == []
