"""Bridge's config, read and written under the names of Megatron-LM's arguments."""

from typing import Any

from megatron_patches.adapters.hooked import notation
from megatron_patches.distributed.pipeline_layout import LAYOUT, pipeline_layout

# Where several have one name, the first counts.
_SECTIONS = "checkpoint model optimizer ddp dist validation train rng tokenizer dataset profiling"
_RENAMED = dict(zip(notation.FLAGS, notation.IN_CONFIG, strict=True))
_RENAMED |= {"num_experts": "num_moe_experts"}
_NEGATED = ("no_save_optim", "no_load_optim", "no_load_rng")


class ConfigView:
    _sections: list[Any]

    def __init__(self, config: Any) -> None:
        vars(self)["_sections"] = [getattr(config, name, None) for name in _SECTIONS.split()]

    def __getattr__(self, name: str) -> Any:
        value = getattr(*self._place(name))
        if name == LAYOUT and hasattr(value, "layout"):
            return _as_text(value.layout)
        return not value if name in _NEGATED else value

    def __setattr__(self, name: str, value: Any) -> None:
        section, own_name = self._place(name)
        if name == LAYOUT and value:
            notation.set_in_config(section, {LAYOUT: value})
        else:
            setattr(section, own_name, not value if name in _NEGATED else value)

    def _place(self, name: str) -> tuple[Any, str]:
        own = name.removeprefix("no_") if name in _NEGATED else _RENAMED.get(name, name)
        for section in self._sections:
            if hasattr(section, own):
                return section, own
        raise AttributeError(name=name, obj=self)


def _as_text(by_stage: list[list[list[Any]]]) -> str:
    chunks = [[part.name for part in each] for turn in zip(*by_stage, strict=True) for each in turn]
    return pipeline_layout([parts.count("decoder") for parts in chunks], chunks)
