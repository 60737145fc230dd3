"""What watching costs Megatron-LM's unchanged pretrain_gpt.py on a GPU, beside torchrun.

MEGATRON_LM_PATH names a checkout of core_v0.16.1. Runs take turns, and step times come from
Megatron's own log.
"""

import argparse
import importlib.util
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import Targets, running
from failslow.node.telemetry.sensors import visible_gpus
from tests.harness import BIN, clean_environment, free_port

MAX_COST = 0.003
# Each line of the log is a mean over these steps, which hold the sampled ones in proportion.
LOG_INTERVAL, WARM_LINES = 10, 2
RUN_SECONDS = 1800
# Layers, hidden size, sequence length, micro-batch size, micro-batches on each GPU, and steps.
MODELS = {
    "fills the GPU": (24, 2048, 2048, 2, 4, 60),
    "bound by kernel launches": (24, 256, 128, 1, 4, 200),
}
CPU_MODELS = {"tiny, on the CPU": (2, 64, 16, 1, 2, 60)}
COMMON = (
    *("--mock-data", "--tokenizer-type", "NullTokenizer", "--vocab-size", 8191, "--lr", 1e-4),
    *("--eval-iters", 0, "--eval-interval", 10**6, "--log-interval", LOG_INTERVAL),
)
UNFUSED = (
    *("--transformer-impl", "local", "--no-persist-layer-norm", "--no-rope-fusion"),
    *("--no-gradient-accumulation-fusion", "--no-masked-softmax-fusion"),
)
ON_CPU = (
    *(*UNFUSED, "--distributed-backend", "gloo", "--use-cpu-initialization", "--num-workers", 0),
    *("--no-bias-gelu-fusion", "--no-bias-dropout-fusion"),
)
STEP_MS = re.compile(r"elapsed time per iteration \(ms\): ([\d.]+)")
PARAMETERS = re.compile(r"number of parameters on .*: (\d+)")


def script(checkout, model, ranks, device):
    layers, hidden, length, micro_batch, micro_batches, steps = model
    has_kernels = all(map(importlib.util.find_spec, ("transformer_engine", "apex")))
    return (
        *(checkout / "pretrain_gpt.py", *COMMON, "--train-iters", steps),
        *("--num-layers", layers, "--hidden-size", hidden, "--num-attention-heads", hidden // 64),
        *("--seq-length", length, "--max-position-embeddings", length),
        *("--micro-batch-size", micro_batch),
        *("--global-batch-size", micro_batch * micro_batches * ranks),
        *(ON_CPU if device == "cpu" else ("--bf16", *(() if has_kernels else UNFUSED))),
    )


def under_failslow(words, ranks, device, env):
    with running("--device", device, "--nproc-per-node", ranks, "--", *words, env=env) as job:
        job.finish(seconds=RUN_SECONDS)
        if not job.steps() or job.events("telemetry_off") or job.events("megatron_not_hooked"):
            sys.exit(f"The job was not watched, so its time would prove nothing:\n{job.story()}")
        return job.output()


def under_torchrun(words, ranks, device, env):
    command = [BIN / "python", "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += [Path(__file__).with_name("unwatched.py"), device, *words]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            list(map(str, command)),
            cwd=folder,
            env=clean_environment(**env),
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(f"torchrun failed:\n{done.stderr[-4000:]}")
    return done.stdout


def step_ms(log):
    """The mean, so that a cost that comes only now and then counts too."""
    return statistics.fmean(map(float, STEP_MS.findall(log)[WARM_LINES:]))


def compare(words, pairs, *how):
    """The share by which steps are longer, its standard error, and words for the model."""
    costs, plain_ms = [], []
    for pair in range(pairs):
        # Who goes first changes, so that a GPU that warms up favours neither.
        order = (under_torchrun, under_failslow)[:: -1 if pair % 2 else 1]
        logs = {launch: launch(words, *how) for launch in order}
        plain_ms.append(step_ms(logs[under_torchrun]))
        costs.append(step_ms(logs[under_failslow]) / plain_ms[-1] - 1)
    millions = int(PARAMETERS.findall(logs[under_torchrun])[0]) / 1e6
    size = f"{millions:,.1f} million parameters, {statistics.fmean(plain_ms):.1f} ms a step"
    return statistics.fmean(costs), statistics.stdev(costs) / pairs**0.5, size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="only try the benchmark itself out")
    parser.add_argument("--pairs", type=int, default=6, help="runs under each launcher")
    options = parser.parse_args()
    if options.pairs < 2:
        parser.error("--pairs must be at least 2, to give an uncertainty")
    checkout = Path(os.environ.get("MEGATRON_LM_PATH", "")).resolve()
    ranks = 1 if options.cpu else len(visible_gpus(os.environ))
    if not ranks:
        return print("Not run: it needs a GPU.")
    if not (checkout / "pretrain_gpt.py").is_file():
        return print("Not run: set MEGATRON_LM_PATH to a checkout of Megatron-LM at core_v0.16.1.")
    device = "cpu" if options.cpu else "cuda"
    # For both sides. torchrun would leave it out for a single rank.
    env = {"OMP_NUM_THREADS": "1"}
    if not options.cpu:
        everything = ",".join(map(str, range(ranks)))
        env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", everything)
    with Targets() as targets:
        for name, model in (CPU_MODELS if options.cpu else MODELS).items():
            words = script(checkout, model, ranks, device)
            cost, error, size = compare(words, options.pairs, ranks, device, env)
            line = (
                f"{name} ({model[0]} layers of {model[1]}, sequences of {model[2]}, {size}, "
                f"DP {ranks}): {cost:+.2%} ± {error:.2%} over {options.pairs} pairs of runs"
            )
            if options.cpu:
                print(f"{line}. This says nothing about the target, which is for GPUs.")
                continue
            if abs(cost - MAX_COST) < 2 * error:
                line += ", too close to call without more --pairs"
            targets.check(cost <= MAX_COST, f"{line} (at most {MAX_COST:.1%})")


if __name__ == "__main__":
    main()
