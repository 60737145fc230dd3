"""char_gpt.py's model under FSDP, with sharded checkpoints. It uses failslow.api.

failslow-run --nproc-per-node 2 -- examples/fsdp_resume.py input.txt --checkpoints ckpt
"""

import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from char_gpt import CharGPT, batch, join_ranks, option_parser, read_text
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from failslow import api

KEPT_CHECKPOINTS = 2


class Checkpoints:
    """One folder a step, on a file system that all nodes share."""

    def __init__(self, root: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer):
        self._root, self._model, self._optimizer = root, model, optimizer

    def load(self) -> int:
        """The step of the newest complete checkpoint, or 0."""
        folders = self._complete()
        if not folders:
            return 0
        weights, moments = get_state_dict(self._model, self._optimizer)
        dcp.load({"weights": weights, "moments": moments}, checkpoint_id=folders[-1])
        set_state_dict(
            self._model, self._optimizer, model_state_dict=weights, optim_state_dict=moments
        )
        return int(folders[-1].name.removeprefix("step_"))

    def save(self, step: int) -> None:
        weights, moments = get_state_dict(self._model, self._optimizer)
        folder = self._root / f"step_{step:09d}"
        dcp.save({"weights": weights, "moments": moments}, checkpoint_id=folder)
        if dist.get_rank() == 0:
            for old in self._complete()[:-KEPT_CHECKPOINTS]:
                shutil.rmtree(old)

    def _complete(self) -> list[Path]:
        # PyTorch writes .metadata last, once all ranks have written their shards.
        return sorted(path.parent for path in self._root.glob("step_*/.metadata"))


def main() -> None:
    parser = option_parser(__doc__)
    parser.add_argument("--checkpoints", type=Path, default=Path("fsdp_checkpoints"))
    parser.add_argument("--save-every", type=int, default=200)
    options = parser.parse_args()
    text, alphabet = read_text(options.text, options.context)
    device = join_ranks(options.batch_size)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    torch.manual_seed(0)
    model = CharGPT(len(alphabet), options)
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    checkpoints = Checkpoints(options.checkpoints, model, optimizer)
    saved = checkpoints.load()

    with api.training(step=saved, total_steps=options.steps, resumes=True) as run:
        while run.step < options.steps and not run.should_stop:
            loss = model(batch(text, run.step + 1, options).to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.end_step(loss=loss.item(), tokens=options.batch_size * options.context)
            if run.should_stop or run.step % options.save_every == 0 or run.step == options.steps:
                with run.phase("save"):
                    checkpoints.save(run.step)
                if dist.get_rank() == 0:
                    print(f"step {run.step}: saved, with loss {loss.item():.6f} on rank 0")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
