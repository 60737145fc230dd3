"""Bridge's checkpoints stay the user's after a move."""

import re
import subprocess
import sys

import pytest
import yaml

from tests.harness import clean_environment, free_port
from tests.stock.jobs import layers
from tests.training.adapters import TESTS, bridge

pytestmark = [pytest.mark.releases, pytest.mark.timeout(900)]

ALONE = """
import functools, runpy, sys
from megatron_patches.emulation import cpu
cpu.redirect_cuda()
import without_gpu
from megatron.bridge.training import initialize, setup
from megatron_patches.adapters.hooked.optimizer_repairs import mend_distributed_optimizer
cpu.prepare_megatron_lm(), cpu.prepare_bridge(), mend_distributed_optimizer()
initialize.compile_helpers = lambda: None
setup.initialize_megatron = functools.partial(setup.initialize_megatron, allow_no_cuda=True)
runpy.run_module("recipe", run_name="__main__")
"""
ON_A_CPU = (
    *("dist.distributed_backend='gloo'", "model.use_cpu_initialization=True"),
    *("model.masked_softmax_fusion=False", "model.gradient_accumulation_fusion=False"),
    *("model.apply_rope_fusion=False", "model.deallocate_pipeline_outputs=False"),
)


def test_one_that_is_tied_to_its_split_loads_without_failslow(supervisor, tmp_path):
    """Without it, the script gets only the stand-ins for a GPU and for the fused Adam."""
    env = bridge("0.8.0").env(TESTS / "bridge")
    own = ("optimizer.use_distributed_optimizer=True", "ddp.use_distributed_optimizer=True")
    own += ("checkpoint.save_interval=8", "checkpoint.most_recent_k=2", "checkpoint.load='saved'")
    job = supervisor("--mitigate", "off", "--", TESTS / "bridge/recipe.py", *own, env=env)
    job.wait_running()
    job.must("repartition", "1,3")
    saves = len(job.events("checkpoint_saved"))
    step = job.wait_for_event("checkpoint_saved", saves + 3)["step"]
    job.wait_running(step=step + 3)
    assert layers(job) == [[0], [1, 2, 3]] and not job.events("checkpoint_tied")
    job.stop()
    older, _ = sorted((job.folder / "saved").glob("iter_*"))
    config = yaml.safe_load((older / "run_config.yaml").read_text())
    assert config["checkpoint"]["save"] == "saved"
    assert config["model"]["pipeline_model_parallel_layout"] is None

    step = int(older.name[5:])
    (tmp_path / "alone.py").write_text(ALONE)
    torchrun = ("-m", "torch.distributed.run", "--master-port", free_port(), "--nproc-per-node", 2)
    once = (
        f"checkpoint.ckpt_step={step}",
        f"train.exit_interval={step + 1}",
        "checkpoint.save=None",
    )
    done = subprocess.run(
        [sys.executable, *map(str, (*torchrun, tmp_path / "alone.py", *own, *ON_A_CPU, *once))],
        cwd=job.folder,
        env=clean_environment(GLOO_SOCKET_IFNAME="lo", **env),
        capture_output=True,
        text=True,
    )
    found = re.search(rf"iteration +{step + 1}/.*lm loss: (\S+)", done.stdout + done.stderr)
    assert found, done.stdout[-2000:] + done.stderr[-4000:]
    assert float(found[1]) == pytest.approx(job.losses()[step + 1], abs=1e-5)
