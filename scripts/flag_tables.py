"""Print the tables of settings for docs/reference.md."""

from pydantic import BaseModel

from failslow.config.settings import PRESETS, Settings, TrainerSettings
from failslow.config.sources import flag


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None or value is False or value == {} else str(value)


def table(model: type[BaseModel], presets: tuple[str, ...] = ()) -> str:
    headings = ["Flag", "Meaning", *(f"`{name}`" for name in presets)] + ["Default"] * (not presets)
    rows = [headings, ["---"] * len(headings)]
    for name, field in model.model_fields.items():
        defaults = [(PRESETS[p] | {"preset": p}).get(name, field.default) for p in presets]
        label = "`env:`" if name == "env" else f"`{flag(name)}`"
        rows.append([label, field.description or "", *map(_cell, defaults or [field.default])])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def tables() -> list[str]:
    return [table(Settings), table(TrainerSettings, tuple(PRESETS))]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
