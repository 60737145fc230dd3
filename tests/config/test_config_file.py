"""A config file means what it says, or is refused."""

from pathlib import Path

import pytest

from failslow.config.job import resolve
from failslow.errors import UserError


@pytest.fixture
def read(tmp_path):
    def settings(text):
        (tmp_path / "job.yaml").write_text(text)
        return resolve({}, {}, tmp_path / "job.yaml", (), lambda _: 0).settings

    return settings


@pytest.mark.parametrize(
    "value",
    ["0022", "1.10", "OFF", "12:30", "True", "1_000", "0x1F", "2026-13-01", "null", "=", ""],
)
def test_a_variable_stays_as_typed(read, value):
    assert read(f"env:\n  A: {value}\n  ON: 'it''s'").env == {"A": value, "ON": "it's"}


@pytest.mark.parametrize("name", ["2026-13-01", "2026-01-01", "0022", "1.10"])
def test_a_path_or_a_name_stays_as_typed(read, name):
    settings = read(f"logdir: {name}\nwandb_project: {name}")
    assert (settings.logdir, settings.wandb_project) == (Path(name), name)


def test_merges_anchors_and_yamls_own_values_still_load(read):
    settings = read(
        "<<: [{grace: 1, probe: 0}, {probe: 1, pp: 1}]\nGRACE: 1:30\ntp: &size 0x2\nckpt_dir:\n"
        "preflight: yes\nmitigate: OFF\nformat: '1'\nenv: {<<: {A: 1, a-b: 2}, A: *size, a_b: 3}"
    )
    assert (settings.grace, settings.probe, settings.tp, settings.pp) == (90, 0, 2, 1)
    assert (settings.ckpt_dir, settings.preflight, settings.mitigate) == (None, True, "off")
    assert settings.env == {"A": "0x2", "a-b": "2", "a_b": "3"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tp: 1\npp: 1\ntp: 2", "sets tp twice, on lines 1 and 3"),
        ("redis-port: 7001\nRedis_Port: 7002", "sets Redis_Port twice"),
        ("env:\n  A: hush\n  A: hush", "sets A twice, on lines 2 and 3"),
        ("env: {A: 1}\nenv: {B: 1}", "sets env twice"),
        ("tp: 2026-13-01", "--tp cannot be '2026-13-01'"),
        ("tp: 0x_", "--tp cannot be '0x_'"),
        ("logdir: !ENV hush", "gives logdir a YAML tag"),
        ("env: {A: [hush]}", "gives A a list"),
        ("env: A=hush", "name: value"),
        ("env: {A=hush}", "cannot be an environment variable"),
        ("on_success: [curl, hush]", "gives on_success a list"),
        ("tp: 1\non_success: curl -H Key: hush", "line 2"),
        ("&loop {<<: *loop}", "nested too deeply"),
    ],
)
def test_a_mistake_is_named_without_quoting_a_secret(read, text, words):
    with pytest.raises(UserError) as error:
        read(text)
    assert words in str(error.value) and "hush" not in str(error.value)
