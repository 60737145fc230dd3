"""A character-level GPT, trained with DDP on a text file. It knows nothing of failslow.

failslow-run --nproc-per-node 2 -- examples/char_gpt.py input.txt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

VALIDATION_SHARE = 0.1
VALIDATION_BATCHES = 8


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            self.to_heads(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class CharGPT(nn.Module):
    def __init__(self, symbols: int, options: argparse.Namespace) -> None:
        super().__init__()
        width = options.width
        self.symbols = nn.Embedding(symbols, width)
        self.positions = nn.Embedding(options.context, width)
        self.blocks = nn.Sequential(*(Block(width, options.heads) for _ in range(options.layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each character from those before it."""
        given, wanted = windows[:, :-1], windows[:, 1:]
        places = torch.arange(given.shape[1], device=given.device)
        logits = self.head(self.blocks(self.symbols(given) + self.positions(places)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten())


def option_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    sizes = {"steps": 2000, "batch-size": 32, "context": 64, "width": 128, "heads": 4, "layers": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--lr", type=float, default=1e-3)
    return parser


def read_text(path: Path, context: int) -> tuple[torch.Tensor, str]:
    """The text as numbers, and its alphabet."""
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None
    if len(text) * VALIDATION_SHARE < context + 2:
        raise SystemExit(f"{path} is too short. Give a longer text, or a smaller --context.")
    alphabet = "".join(sorted(set(text)))
    numbers = {character: number for number, character in enumerate(alphabet)}
    return torch.tensor([numbers[character] for character in text]), alphabet


def join_ranks(batch_size: int) -> torch.device:
    if "RANK" not in os.environ:
        raise SystemExit("Start this script with failslow-run or torchrun.")
    if batch_size % int(os.environ["WORLD_SIZE"]):
        raise SystemExit("--batch-size counts all ranks' samples, so it must divide among them.")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def batch(text: torch.Tensor, number: int, options: argparse.Namespace) -> torch.Tensor:
    """This rank's share of a batch that depends on its number alone."""
    generator = torch.Generator().manual_seed(number)
    starts = torch.randint(len(text) - options.context, (options.batch_size,), generator=generator)
    own = starts.chunk(dist.get_world_size())[dist.get_rank()]
    return text[own[:, None] + torch.arange(options.context + 1)]


def main() -> None:
    parser = option_parser(__doc__)
    parser.add_argument("--validate-every", type=int, default=100)
    parser.add_argument("--output", type=Path, default=Path("char_gpt.pt"))
    options = parser.parse_args()
    text, alphabet = read_text(options.text, options.context)
    held_out = int(len(text) * VALIDATION_SHARE)
    training, validation = text[:-held_out], text[-held_out:]
    device = join_ranks(options.batch_size)
    torch.manual_seed(0)
    model = DistributedDataParallel(CharGPT(len(alphabet), options).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)

    for step in range(1, options.steps + 1):
        model(batch(training, step, options).to(device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % options.validate_every == 0 or step == options.steps:
            with torch.no_grad():
                batches = (batch(validation, n, options) for n in range(VALIDATION_BATCHES))
                loss = torch.stack([model(windows.to(device)) for windows in batches]).mean()
            dist.all_reduce(loss)
            if dist.get_rank() == 0:
                print(f"step {step}: validation loss {loss.item() / dist.get_world_size():.6f}")

    if dist.get_rank() == 0:
        torch.save({"alphabet": alphabet, "weights": model.module.state_dict()}, options.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
