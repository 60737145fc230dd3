"""Prometheus metrics. The controller only hands over references; a scrape does the work."""

import socket
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, Protocol, get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from failslow.config.settings import Settings
from failslow.errors import UserError
from failslow.measure.step import Cause, Episode, Step
from failslow.report.slowness import rank_slowness
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

MAX_NAMED_RANKS = 32
MAX_STAGES = 128
STATES = (
    *("waiting", "starting", "running", "stopping"),
    *("diagnosing", "restarting", "finishing", "finished"),
)
COUNTED_EVENTS = (
    *("generation_started", "worker_failed", "hang_detected", "hang_suspected", "node_replaced"),
    *("slowdown_detected", "plan_proposed", "plan_applied", "plan_reverted", "request_refused"),
    *("checkpoint_failed", "checkpoint_damaged", "restarting_from_scratch", "telemetry_off"),
    *("loss_not_finite", "loss_recovered", "loss_diverged", "loss_spiked"),
    *("storage_failed", "storage_restored", "logs_stalled"),
)


class Standing(Protocol):
    """The part of the controller's status that is served."""

    state: str
    generation: int
    step: int
    total_steps: int | None
    layout: Topology
    layers: tuple[int, ...]
    micro_batches: tuple[int, ...]
    placement: tuple[int, ...]
    loss: float | None
    step_ms: float | None
    tokens_per_second: float | None
    seconds_left: float | None
    spares: int
    episodes: tuple[Episode, ...]


def check_endpoint(settings: Settings) -> None:
    """Refuse an endpoint that the controller could not serve."""
    address, port = settings.metrics_addr, settings.metrics_port
    if port == settings.redis_port:
        raise UserError(f"Port {port} is Redis's. Choose another with --metrics-port.")
    try:
        found = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        socket.create_server(found[0][4], family=found[0][0]).close()
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot serve metrics on port {port} of {address}: "
            f"{getattr(error, 'strerror', error)}. Change --metrics-port or --metrics-addr."
        ) from error


def _labelled(family: Any, name: str, text: str, label: str, values: Mapping[Any, float]) -> Metric:
    metric = family(f"failslow_{name}", text, labels=[label])
    for key, value in values.items():
        metric.add_metric([str(key)], value)
    return metric


class Metrics(Collector):
    def __init__(self, host_of_slot: Callable[[int], str]) -> None:
        self._host_of_slot = host_of_slot
        self._events = dict.fromkeys(COUNTED_EVENTS, 0)
        self._ended_ms = dict.fromkeys(get_args(Cause), 0.0)
        self._served_ms = dict(self._ended_ms)
        self._view: tuple[Standing, dict[str, float]] | None = None
        self._timed_step: Step | None = None
        self._stepped_at: str | None = None

    def serve(self, address: str, port: int) -> Callable[[], None]:
        """Returns what stops the server."""
        registry = CollectorRegistry()
        registry.register(self)
        server, _ = start_http_server(port, address, registry)

        def stop() -> None:
            server.shutdown()
            server.server_close()

        return stop

    def event(self, entry: Mapping[str, Any]) -> None:
        if entry["event"] in self._events:
            self._events[entry["event"]] += 1
        elif entry["event"] == "slowdown_ended":
            self._ended_ms[entry["cause"]] += entry["lost_ms"]

    def step(self, entry: Mapping[str, Any]) -> None:
        self._stepped_at = entry["timestamp"]

    def show(self, standing: Standing, step: Step | None) -> None:
        # One assignment, so that a scrape never counts an episode as both open and ended.
        self._view = (standing, dict(self._ended_ms))
        if step and step is not self._timed_step and step.ranks is not None:
            # Where compute times are sampled, the latest sample stands.
            if not standing.layers or (step.ranks["compute_ms"][:1] > 0).any():
                self._timed_step = step

    def collect(self) -> Iterator[Metric]:
        yield _labelled(
            CounterMetricFamily, "events", "Events since the controller began.", "event",
            self._events,
        )  # fmt: skip
        if self._view:
            standing, ended_ms = self._view
            yield from self._progress(standing)
            yield from self._slowdowns(standing, ended_ms)

    def _progress(self, job: Standing) -> Iterator[Metric]:
        stepped_at = self._stepped_at and datetime.fromisoformat(self._stepped_at).timestamp()
        ratios = rank_slowness(self._timed_step, job.layout)[1] if self._timed_step else ()
        for name, text, value in (
            ("step", "The latest finished step.", job.step),
            ("target_step", "The step at which training ends.", job.total_steps),
            ("generation", "Rises at every restart.", job.generation),
            ("loss", "The latest step's loss.", job.loss),
            ("step_seconds", "Median time of recent steps.", job.step_ms and job.step_ms / 1000),
            ("tokens_per_second", "Recent throughput.", job.tokens_per_second),
            ("remaining_seconds", "Time left at the recent speed.", job.seconds_left),
            ("last_step_timestamp_seconds", "When the latest step ended.", stepped_at or None),
            ("ranks", "Ranks in the job.", job.layout.world_size),
            ("spares", "Spare nodes that are ready.", job.spares),
            ("slowest_rank_ratio", "Slowest rank over the typical one.", max(ratios, default=None)),
            ("micro_batches_min", "Fewest on a replica.", min(job.micro_batches, default=None)),
            ("micro_batches_max", "Most on a replica.", max(job.micro_batches, default=None)),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"failslow_{name}", text, value)
        states = {state: job.state == state for state in STATES}
        yield _labelled(GaugeMetricFamily, "state", "1 for the job's state.", "state", states)
        layers = dict(enumerate(job.layout.layers_by_stage(job.layers)[:MAX_STAGES]))
        yield _labelled(GaugeMetricFamily, "stage_layers", "Layers on a stage.", "stage", layers)

    def _slowdowns(self, job: Standing, ended_ms: dict[str, float]) -> Iterator[Metric]:
        ratios = dict.fromkeys(get_args(Cause), 1.0)
        lost_ms, is_open = dict(ended_ms), Counter(dict.fromkeys(ratios, 0))
        named = GaugeMetricFamily(
            "failslow_slow_rank", "1 for a rank at fault.", labels=["rank", "host", "cause"]
        )
        plan = Plan(placement=job.placement)
        for episode in job.episodes:
            ratios[episode.cause] = episode.slowdown
            lost_ms[episode.cause] += episode.lost_ms
            is_open[episode.cause] += 1
            for rank in episode.ranks[:MAX_NAMED_RANKS]:
                host = self._host_of_slot(plan.slot_of(rank))
                named.add_metric([str(rank), host, episode.cause], 1)
        # An episode's loss can be revised downwards, which Prometheus would take for a reset.
        self._served_ms = {cause: max(ms, self._served_ms[cause]) for cause, ms in lost_ms.items()}
        lost = {cause: ms / 1000 for cause, ms in self._served_ms.items()}
        yield named
        for family, name, text, values in (
            (GaugeMetricFamily, "slowdown_open", "1 while a slowdown lasts.", is_open),
            (GaugeMetricFamily, "slowdown_ratio", "Its step time over the healthy one.", ratios),
            (CounterMetricFamily, "slowdown_lost_seconds", "Time lost to slowdowns.", lost),
        ):
            yield _labelled(family, name, text, "cause", values)
