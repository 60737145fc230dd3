"""A DDP script that knows nothing of failslow. Files in its folder make rank 1 misbehave."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

seen = {
    "arguments": sys.argv[1:],
    "heavy": sorted({"torch", "numpy", "pydantic"} & set(sys.modules)),
    "site": getattr(sys.modules.get("sitecustomize"), "OWNER", None),
    "preload": os.environ.get("LD_PRELOAD"),
}

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

FORWARD_SECONDS, BACKWARD_SECONDS, DATA_SECONDS = 0.03, 0.02, 0.005
rank = int(os.environ.get("RANK", 0))


def told(word):
    return rank == 1 and Path(word).exists()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(DATA_SECONDS)
        while told("hang_in_data"):
            time.sleep(0.05)
        return torch.randn(4, 8)


class Model(torch.nn.Linear):
    def forward(self, x):
        time.sleep(FORWARD_SECONDS * (5 if told("slow") else 1))
        while told("hang"):
            time.sleep(0.05)
        if told("crash"):
            raise ArithmeticError("the test asked for it")
        y = super().forward(x)
        y.register_hook(lambda _: time.sleep(BACKWARD_SECONDS))
        return y


def note_signal(number, _):
    Path(f"signal{rank}").write_text(str(number))


signal.signal(signal.SIGUSR1, note_signal)
child = "import sys; print('megatron_patches' in sys.modules)"
seen["child_hooked"] = subprocess.check_output([sys.executable, "-c", child], text=True).strip()
Path(f"seen{rank}.json").write_text(json.dumps(seen))

dist.init_process_group("gloo")
model = Model(8, 8)
model.register_buffer("shared", torch.zeros(1) if "--buffers" in sys.argv else None)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizers = [torch.optim.SGD([parameter], lr=0.01) for parameter in model.parameters()]
for sample in torch.utils.data.DataLoader(Samples(), batch_size=None):
    model(sample).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    done = torch.tensor(int(Path("finish").exists() or Path(f"signal{rank}").exists()))
    if "--endless" not in sys.argv:
        dist.all_reduce(done, dist.ReduceOp.MIN)
        if done:
            break
dist.destroy_process_group()
