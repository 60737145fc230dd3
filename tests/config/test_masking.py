"""The forms in which a worker may echo a hidden value, and the text that must stay readable."""

import json
import shlex

import pytest

from failslow.config.job import resolve
from failslow.config.masking import Masker
from failslow.node.workers.console_filter import ConsoleFilter
from failslow.protocol.reports import Failure, NodeStatus, Notice, Stopped, Workers
from tests.config.test_redaction import SECRET_ARGUMENTS


def job(arguments="", **flags):
    return resolve(flags, {}, None, (__file__, *shlex.split(arguments)), lambda _: 0)


def mask(arguments, text):
    return Masker(job(arguments), {}).text(text)


@pytest.mark.parametrize("arguments", SECRET_ARGUMENTS)
@pytest.mark.parametrize("form", [" ".join, repr, json.dumps, shlex.join])
def test_the_whole_command_may_be_echoed(arguments, form):
    masked = mask(arguments, f"unrecognized arguments: {form(shlex.split(arguments))}")
    assert "hush" not in masked and "7531" not in masked and masked.startswith("unrecognized")


@pytest.mark.parametrize(
    ("arguments", "echo"),
    [
        ("""--options '{"token": "hush"}'""", "{'token': 'hush'}"),
        ("--data-path https://me:hush@example.invalid/a", "bad password 'hush' for me"),
        ("--header 'Authorization: Bearer hush'", "hush has expired"),
        ("--api-key hush", "GET /v1/hush/runs"),
        ("-phush", "Namespace(p='hush')"),
        ("--cert 'hush-line-one\nhush-line-two'", "hush-line-two"),
        ("--api-key hush-0123456789", "cut in the middle of hush-01"),
        ("--api-key hush-0123456789", "cut in hush-01\ufffd…. Megatron exits with 16"),
    ],
)
def test_a_part_of_it_may_be_too(arguments, echo):
    assert "hush" not in mask(arguments, echo)


def test_the_rest_of_an_error_stays():
    error = 'File "/code/train.py", line 2, in a: OSError: Input/output error at --lr 3e-4 (hidden)'
    assert mask("--mode train --to output --x a --lr 3e-4 --of hidden", error) == error


def test_variables_are_hidden_if_we_gave_them_or_they_sound_secret():
    given = {"NOTE": "hush-given"}
    environ = given | {"HF_TOKEN": "hush-inherited", "PWD": "/home/someone", "EDITOR": "an-editor"}
    masked = Masker(job(env=given), environ).text(" ".join(environ.values()))
    assert masked == "(hidden) (hidden) /home/someone an-editor"


def test_a_report_loses_it_wherever_it_quotes_a_worker_and_keeps_its_names():
    def status(said):
        failure = Failure(rank=0, time=1, summary=said, lines=("first", said), log="gpu01:/log")
        workers = Workers(failures=(failure,), stopped=Stopped(problem=said, own_reason=said))
        names = {"agent": "a", "host": "gpu01", "address": "", "master_seen_as": ""}
        return NodeStatus(**names, node=0, cannot_warm=said, workers=workers)

    def notice(said):
        return Notice(event="checkpoint_damaged", message=said, fields={"step": 1, "reason": said})

    masker = Masker(job("--api-key hush --server gpu01"), {})
    for make in (status, notice):
        assert masker.report(make("no hush")) == make("no (hidden)")


def test_the_console_has_megatrons_list_without_it():
    def listed(key):
        rule = b"[rank 0] ------------------------ %sarguments ------------------------\n"
        lines = b"[rank 0]   lr ........ 0.1\n[rank 0]   wandb_api_key ... %s\n" % key
        return rule % b"" + lines + rule % b"end of "

    resolved = job("--lr 0.1 --wandb-api-key hush")
    console = ConsoleFilter(resolved, Masker(resolved, {}).text)
    assert console.select(listed(b"hush")) == listed(b"(hidden)")
