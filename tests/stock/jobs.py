"""Stock Megatron jobs, and the ordeal that each supported release must come through unchanged."""

import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.harness import NO_SNAPSHOTS, Supervisor, clean_environment, free_port

OWN_SCRIPT = Path(__file__).with_name("pretrain_script.py")
ON_ENGINE = Path(__file__).with_name("on_engine")
"""With this on PYTHONPATH, the workers use Transformer Engine."""
PP2_DP2 = ("--pp", 2, "--nproc-per-node", 4, "--mitigate", "off", "--snapshot-interval", 2)
BATCH = 16
MODEL = (
    *("--num-layers", 4, "--hidden-size", 32, "--num-attention-heads", 2, "--seq-length", 16),
    *("--max-position-embeddings", 16, "--micro-batch-size", 2, "--global-batch-size", BATCH),
    *("--lr", 3e-3, "--lr-decay-style", "cosine", "--lr-warmup-iters", 4, "--lr-decay-iters", 400),
    *("--hidden-dropout", 0, "--attention-dropout", 0, "--log-interval", 1, "--num-workers", 1),
    *("--mock-data", "--tokenizer-type", "NullTokenizer", "--vocab-size", 127),
    *("--eval-interval", 10, "--eval-iters", 1, "--train-iters", 2000),
)
SAVING = ("--save", "saved", "--save-interval", 1000)

_LOG_LINE = re.compile(
    r"iteration +(\d+)/.*consumed samples: +(\d+) .*learning rate: (\S+) .*lm loss: (\S+) "
)


_CHECKOUT = pytest.param("checkout", marks=pytest.mark.slow)
_INSTALLED = pytest.param("installed", marks=pytest.mark.compat)
on_checkout = pytest.mark.parametrize("release", [_CHECKOUT], indirect=True)
on_installed = pytest.mark.parametrize("release", [_INSTALLED], indirect=True)
on_both = pytest.mark.parametrize("release", [_CHECKOUT, _INSTALLED], indirect=True)


def checkout():
    if not os.environ.get("MEGATRON_LM_PATH"):
        pytest.skip("Set MEGATRON_LM_PATH to a checkout of Megatron-LM at core_v0.16.1")
    return Path(os.environ["MEGATRON_LM_PATH"]).resolve()


def logged(job):
    """Megatron's own consumed samples and learning rate, by step. A repeated step must agree."""
    found = {}
    for step, samples, rate, _ in _LOG_LINE.findall(job.output()):
        assert found.setdefault(int(step), (int(samples), rate)) == (int(samples), rate)
    return found


def logged_losses(job):
    return {int(step): float(loss) for step, _, _, loss in _LOG_LINE.findall(job.output())}


def run_alone(job, script, ranks, env):
    """The losses that Megatron logs under torchrun, with the flags that the job added for a CPU."""
    added = job.events("megatron_arguments")[0]["message"].partition("Added: ")[2].split(";")[0]
    torchrun = ("-m", "torch.distributed.run", "--master-port", free_port(), "--nproc-per-node")
    words = (*torchrun, ranks, Path(__file__).with_name("alone.py"), *script, *added.split())
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=job.folder,
        env=clean_environment(GLOO_SOCKET_IFNAME="lo", **env),
        capture_output=True,
        text=True,
    )
    losses = {int(step): float(loss) for step, _, _, loss in _LOG_LINE.findall(done.stdout)}
    assert losses, done.stdout[-2000:] + done.stderr[-6000:]
    return losses


def micro_batches(job):
    """What pretrain_script.py trained on, by step."""
    found = {}
    for path in job.folder.glob("samples-*.txt"):
        for line in path.read_text().splitlines():
            consumed, *samples = map(int, line.split())
            found.setdefault(consumed // BATCH + 1, set()).add(tuple(samples))
    return found


def layers(job):
    return [worker["layers"] for worker in job.wait_running()["workers"]]


def pids(job):
    return [worker["pid"] for worker in job.wait_running()["workers"]]


def split_held(job):
    """From the layers that the ranks' models really hold. Chunks of one stage are not adjacent."""
    stage_of = {n: w["stage"] for w in job.wait_running()["workers"] for n in w["layers"]}
    return [len(list(run)) for _, run in itertools.groupby(stage_of[n] for n in sorted(stage_of))]


class References:
    """The losses of undisturbed runs, with no snapshots. Each runs only as far as is needed."""

    def __init__(self, folder):
        self._folder, self._losses = folder, {}

    def worst_difference(self, job, command, **options):
        """Steps that were made twice count both times."""
        steps = [step for step in job.steps() if step["loss"] is not None]
        last, key = max(step["step"] for step in steps), tuple(map(str, command))
        if last not in self._losses.get(key, ()):
            folder = tempfile.mkdtemp(dir=self._folder)
            with Supervisor(folder, *NO_SNAPSHOTS, *command, **options) as reference:
                reference.wait_for(lambda: last in reference.losses(), seconds=900)
                self._losses[key] = reference.losses()
        expected = self._losses[key]
        assert expected[last] < expected[1] - 0.01
        assert {step["step"] for step in steps} == set(range(1, last + 1))
        worst = max(abs(step["loss"] - expected[step["step"]]) for step in steps)
        print(f"{last} steps; the largest difference in loss is {worst:.2g}")
        return worst


def disturb(job):
    """At PP 2 x DP 2: shift, move live and through the disk, and kill a worker."""
    job.wait_running(step=3)
    job.must("rebalance", "6,2")
    job.advance(2)
    before = pids(job)
    job.must("repartition", "1,3")
    assert layers(job) == [[0]] * 2 + [[1, 2, 3]] * 2 and pids(job) == before
    assert not list(job.folder.glob("saved/iter_*"))
    job.advance(2)
    job.must("repartition", "3,1", "--disk")
    assert layers(job) == [[0, 1, 2]] * 2 + [[3]] * 2
    job.must("rebalance", "3,5")
    killed_at = job.advance(4)["step"]
    os.kill(job.worker_pid(2), signal.SIGKILL)
    job.wait_running(generation=4, step=killed_at + 3)
    job.stop()
    starts = job.events("generation_started")
    assert [event["source"] for event in starts] == ["nothing", "live", "disk", "snapshot"]
    assert starts[3]["step"] > starts[2]["step"] > 0
    assert starts[3]["micro_batches"] == [3, 5]


def compare(job, undisturbed, tolerance=1e-5):
    """Returns the largest difference in loss."""
    last = max(job.losses())
    undisturbed.wait_running(step=last + 1)
    undisturbed.stop()
    steps = range(1, last + 1)
    ours, theirs = logged(job), logged(undisturbed)
    assert [ours[step] for step in steps] == [theirs[step] for step in steps]
    ours, theirs = micro_batches(job), micro_batches(undisturbed)
    assert [ours.get(step) for step in steps] == [theirs.get(step) for step in steps]
    expected = undisturbed.losses()
    assert expected[last] < expected[1] - 0.01
    worst = max(abs(step["loss"] - expected[step["step"]]) for step in job.steps())
    assert worst <= tolerance
    # After a start, Megatron's second line averages two steps.
    blurred = {event["step"] + 2 for event in job.events("generation_started")}
    for step, loss in logged_losses(job).items():
        assert step in blurred or loss == pytest.approx(expected[step], abs=tolerance)
    print(f"{last} steps; the largest difference in loss is {worst:.2g}")
    return worst
