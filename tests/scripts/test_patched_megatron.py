"""A script that patches Megatron on its first line, as those of MindSpeed and verl do."""

import os
import signal

import pytest

from tests.stock.jobs import MODEL, OWN_SCRIPT, SAVING, checkout

pytestmark = pytest.mark.timeout(900)

ADAPTOR = """
import functools, os, sys
clean = not {"torch", "numpy", "megatron"} & set(sys.modules)

def noting(name, function):
    def patch(*args, **kwargs):
        with open(f"calls-{os.environ['RANK']}", "a") as log:
            print(name, file=log)
        return function(*args, **kwargs)
    return patch

import megatron.core.optimizer as optimizer
optimizer.get_megatron_optimizer = noting(f"optimizer-{clean}", optimizer.get_megatron_optimizer)

import inspect
from megatron.training import checkpointing, training

# A changed copy, which never calls the function that it replaces.
exec(inspect.getsource(inspect.unwrap(training.train_step)), vars(training))
training.train_step = noting("step", training.train_step)
main = functools.wraps(training.pretrain)(noting("main", training.pretrain))
training.pretrain = sys.modules["megatron.training"].pretrain = main

# As MindSpeed does: in every module that has imported the function.
original = checkpointing.save_checkpoint
patch = noting("save", original)
for name, module in list(sys.modules.items()):
    if name.startswith("megatron") and vars(module).get("save_checkpoint") is original:
        module.save_checkpoint = patch

# And one that comes once the hooks are in.
def setup(*args, original=training.setup_model_and_optimizer, **kwargs):
    name = "checkpoint_and_decide_exit"
    setattr(training, name, noting("late", getattr(training, name)))
    return original(*args, **kwargs)

training.setup_model_and_optimizer = setup
"""


def check_patches_and_hooks(supervisor, tmp_path, source, launcher, command, paths=()):
    code = tmp_path / "code"
    code.mkdir()
    (code / "adaptor.py").write_text(ADAPTOR)
    (code / "train.py").write_text(f"import adaptor\n{source.read_text()}")
    paths = filter(None, [str(code), *map(str, paths), os.environ.get("PYTHONPATH")])
    flags = ("--launcher", launcher, "--mitigate", "off", "--snapshot-interval", 2)
    env = {"PYTHONPATH": os.pathsep.join(paths), "HF_HOME": str(tmp_path)}
    cache = ("--data-cache-path", tmp_path / "cache")
    job = supervisor("--nproc-per-node", 2, *flags, *command, *MODEL, *SAVING, *cache, env=env)
    first = job.folder / "calls-1"
    job.wait_for(lambda: first.exists() and "step" in first.read_text(), "a step")
    assert "optimizer-True" in first.read_text().split()
    job.wait_running(step=2)
    job.must("restart")
    job.advance(2)
    job.process.send_signal(signal.SIGUSR1)
    job.finish(128 + signal.SIGUSR1)

    steps = [step["step"] for step in job.steps()]
    assert steps == list(range(1, len(steps) + 1))
    for rank in (0, 1):
        calls = (job.folder / f"calls-{rank}").read_text().split()
        counts = {name: calls.count(name) for name in calls}
        each_step = dict.fromkeys(("step", "late"), len(steps))
        assert counts == {"main": 2, "optimizer-True": 2, "save": 1, **each_step}
    assert [event["step"] for event in job.events("checkpoint_saved")] == steps[-1:]
    assert "anew" not in job.output() and "not hooked" not in job.output()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["direct", "torchrun", "accelerate"])
def test_pretrain_gpt_gets_its_patches_and_the_hooks(supervisor, tmp_path, launcher):
    source, command = checkout() / "pretrain_gpt.py", ("--", tmp_path / "code/train.py")
    check_patches_and_hooks(supervisor, tmp_path, source, launcher, command, [checkout()])


@pytest.mark.compat
def test_so_does_a_module_on_the_newest_release(supervisor, tmp_path):
    check_patches_and_hooks(supervisor, tmp_path, OWN_SCRIPT, "direct", ("-m", "train"))
