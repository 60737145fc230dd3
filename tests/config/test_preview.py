"""A script that makes its settings in Python is run as far as `pretrain`, to learn them."""

import os

import pytest

from failslow.config.job import resolve
from failslow.errors import UserError

MEGATRON = {
    "training/__init__.py": "from megatron.training import arguments\n"
    "def pretrain(args):\n"
    "    arguments.validate_args(args, {'save': 'by default'})\n"
    "    open('trained', 'w')",
    "training/arguments.py": "def validate_args(args, defaults): ...",
    "bridge/training/pretrain.py": "def runtime_config_update(config): ...\n"
    "def pretrain(config):\n"
    "    runtime_config_update(config)\n"
    "    open('trained', 'w')",
}
SETTINGS = "from types import SimpleNamespace as S\nimport os, sys\n"
OWN_MODULE = (
    f"{SETTINGS}from megatron.training import pretrain\n"
    "def main(save):\n"
    "    pretrain(S(tensor_model_parallel_size=1, pipeline_model_parallel_size=2, save=save))"
)
BRIDGE = (
    f"{SETTINGS}from megatron.bridge.training.pretrain import pretrain\n"
    "model = S(tensor_model_parallel_size=2, pipeline_model_parallel_size=3)\n"
    "pretrain(S(model=model, checkpoint=S(save=sys.argv[1] + os.environ['WORLD_SIZE'])))"
)


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A few lines stand in for Megatron, which would take seconds to import."""
    monkeypatch.chdir(tmp_path)

    def make(files, *arguments, **flags):
        for name, text in ({f"lib/megatron/{n}": t for n, t in MEGATRON.items()} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        env = {"PYTHONPATH": str(tmp_path / "lib"), "PATH": os.environ["PATH"]}
        found = resolve(flags, env, None, ["train.py", *arguments], lambda _: 0)
        assert not (tmp_path / "trained").exists()
        return found

    return make


@pytest.mark.parametrize(("save", "folder"), [("'here'", "here"), ("None", "by default")])
def test_pretrain_is_found_through_the_scripts_own_modules(job, tmp_path, save, folder):
    files = {"ours/__init__.py": "from .loop import main", "ours/loop.py": OWN_MODULE}
    found = job(files | {"train.py": f"import ours\nours.main({save})"})
    assert (found.kind, found.topology.pp, found.ckpt_dir) == ("megatron", 2, tmp_path / folder)
    assert found.saves_in_folder and not found.takes_flags


def test_bridges_layout_and_folder_come_from_its_config(job, tmp_path):
    found = job({"train.py": BRIDGE}, "a $(word) ", nproc_per_node=12)
    assert (found.topology.tp, found.topology.pp, found.topology.dp) == (2, 3, 2)
    assert found.ckpt_dir == tmp_path / "a $(word) 12"


@pytest.mark.parametrize(
    ("flags", "words"), [({"pp": 2}, "--pp"), ({"ckpt_dir": "x"}, "--ckpt-dir")]
)
def test_a_flag_that_contradicts_the_config_is_refused(job, flags, words):
    with pytest.raises(UserError, match=words):
        job({"train.py": BRIDGE}, "saved", **flags)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("pass", "ends without a call of pretrain"),
        ("{}['secret']", "fails before it calls pretrain, with KeyError"),
        ("import os; os.abort()", "dies before"),
        ("import torch; torch.distributed.init_process_group('gloo')", "makes a process group"),
    ],
)
def test_one_that_does_not_get_there_is_a_plain_script_and_is_told_why(job, line, why):
    found = job({"loop.py": OWN_MODULE, "train.py": f"import loop\n{line}"})
    assert found.kind == "script" and why in found.notes[-1] and "secret" not in found.notes[-1]


def test_any_other_script_is_not_run(job, tmp_path):
    files = {"helper.py": "import json", "train.py": "import helper\nopen('trained', 'w')"}
    assert job(files | {"loop.py": OWN_MODULE}).kind == "script"


def test_it_can_be_turned_off(job):
    assert job({"train.py": BRIDGE}, "saved", no_preview=True).kind == "script"


def test_a_url_is_not_taken_for_a_folder(job, tmp_path):
    found = job({"train.py": BRIDGE}, "msc://bucket/run")
    assert found.ckpt_dir == tmp_path / "trainlog/checkpoints" and not found.saves_in_folder


def test_nodes_that_found_different_things_do_not_match(job):
    found, plain = (job({"train.py": BRIDGE}, "x", tp=2, pp=3, no_preview=n) for n in (False, True))
    assert found.fingerprint() != plain.fingerprint()
