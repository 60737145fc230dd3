"""No line, however it is made, takes more than a moment. Each of these once took many minutes."""

import json
import subprocess

import pytest

from tests.harness import BIN

# Out of their canonical order, which is what normalising has to put right.
MARKS = "\u0301" * 250_000 + "\u0316" * 250_000
LOG = "".join(f"iteration {n}/9 | elapsed time per iteration (ms): 100.0 |\n" for n in range(1, 10))
ROWS = "".join(f"{n},100.5\n" for n in range(1, 10))
SWIFT = "{{'global_step': {}, 'train_speed(s/it)': 1.5, {}}}\n"
INPUTS = {
    "marks in a log": f"{MARKS}\n{LOG}",
    "marks in a time": f"step,time_ms\n0,1{MARKS}\n{ROWS}",
    "marks in a step": f"step,time_ms\n1{MARKS},1\n{ROWS}",
    "spaces in a time": f"step,time_ms\n0,1{' ' * 500_000}x\n{ROWS}",
    "open brackets": "".join(SWIFT.format(n, "train_speed(" * 80_000) for n in range(1, 10)),
    "columns": "Step,r - step_time_ms,"
    + ",".join(f"{n} - a,c{n}" for n in range(25_000))
    + f"\n{ROWS}",
}


@pytest.mark.parametrize("name", INPUTS)
def test_the_steps_around_it_are_read(tmp_path, name):
    (tmp_path / "input").write_text(INPUTS[name])
    # In a process, as nothing else interrupts a regular expression.
    command = [BIN / "failslow", "analyze", tmp_path / "input", "--json"]
    assert json.loads(subprocess.check_output(command, timeout=60))["points"] == 9
