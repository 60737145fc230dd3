import json
import subprocess
import tempfile
from pathlib import Path

import pytest


class Faults:
    """Scripts a worker's misbehaviour; see faults/sitecustomize.py."""

    def __init__(self, folder):
        self.path = folder / "fault.json"
        hooks = Path(__file__).parent / "faults"
        self.env = {"PYTHONPATH": str(hooks), "TEST_FAULT": str(self.path)}

    def arm(self, do, **where):
        self.path.write_text(json.dumps({"do": do, **where}))

    def disarm(self):
        self.path.unlink(missing_ok=True)


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


@pytest.fixture
def small_disk():
    """Makes file systems that really fill up."""
    mounted = []

    def mount(megabytes):
        folder = Path(tempfile.mkdtemp(prefix="test-failslow."))
        command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
        if subprocess.run(command, capture_output=True).returncode:
            folder.rmdir()
            pytest.skip("mounting a tmpfs needs root")
        mounted.append(folder)
        return folder

    yield mount
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)
        folder.rmdir()
