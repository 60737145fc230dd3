"""The jobs whose state is moved. Each has two stages on four ranks."""

from typing import NamedTuple


class Case(NamedTuple):
    before: tuple[int, ...] = (1, 2)
    after: tuple[int, ...] = (2, 1)
    tp: int = 1
    experts: int | None = None
    ep: int = 1
    etp: int = 1
    optimizer: str = "adam"
    sharded: bool = False
    bf16: bool = False

    @property
    def chunks(self):
        return len(self.before) // 2


CASES = {
    "two chunks": Case(before=(2, 1, 1, 1), after=(1, 2, 1, 1), tp=2, etp=2),
    "experts": Case(experts=4, ep=2),
    "experts split by tensor only": Case(experts=2, etp=2),
    "experts whole where the rest is split": Case(experts=2, tp=2),
    "all at once": Case((1, 1, 1, 2), (2, 1, 1, 1), experts=4, ep=2, sharded=True, bf16=True),
    "sgd": Case(optimizer="sgd", bf16=True),
    "adafactor": Case(optimizer="adafactor"),
}
