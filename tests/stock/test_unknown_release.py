"""A Megatron that the hooks do not know is left as it is."""

SCRIPT = """
from megatron.training import pretrain
pretrain()
"""
PRETRAIN = """
import signal, sys
import torch

def pretrain():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(3):
        weight.square().sum().backward()
        optimizer.step()
    print("hooked" if hasattr(pretrain, "__wrapped__") else "untouched", *sys.argv[1:])
    print("SIGTERM ends it:", signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
"""


def test_it_gets_plain_supervision_and_a_notice(supervisor, tmp_path):
    """The installed megatron.core, beside a megatron.training that has none of the functions."""
    package = tmp_path / "code/megatron"
    (package / "training").mkdir(parents=True)
    (package / "training/__init__.py").write_text(PRETRAIN)
    for name in ("arguments", "initialize", "training"):
        (package / f"training/{name}.py").touch()
    (tmp_path / "code/train.py").write_text(SCRIPT)

    job = supervisor("--ckpt-dir", tmp_path / "saved", "--", tmp_path / "code/train.py", "--load=x")
    job.finish()
    (notice,) = job.events("megatron_not_hooked")
    assert "no remedies" in notice["message"]
    assert f"untouched --load=x --save {tmp_path}/saved --save-interval" in job.output()
    assert "SIGTERM ends it: True" in job.output()
    assert "Added: --save" in notice["message"]
    assert [step["step"] for step in job.steps()] == [1, 2, 3]
