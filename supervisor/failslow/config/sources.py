"""Merge flags, the environment and a config file, in that order of precedence."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from failslow.config.settings import Settings, TrainerSettings
from failslow.errors import UserError

NAMES = (*Settings.model_fields, *TrainerSettings.model_fields)

Model = TypeVar("Model", bound=BaseModel)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_config(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Fix this:\n{error}") from error
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `name: value`, such as `tp: 2`.")
    if content.pop("format", 1) != 1:
        raise UserError(f"{path} has a `format` other than 1. Upgrade failslow to read it.")
    values = {}
    for key, value in content.items():
        name = str(key).lower().replace("-", "_")
        if name not in NAMES:
            close = difflib.get_close_matches(name, NAMES, n=1)
            hint = f"Did you mean {close[0]}?" if close else "See failslow-run --help."
            raise UserError(f"{path} has an unknown setting, {key}. {hint}")
        if value is not None:
            values[name] = value
    # YAML reads a bare `off` as false.
    if values.get("mitigate") is False:
        values["mitigate"] = "off"
    if isinstance(values.get("env"), dict):
        values["env"] = {
            str(name): str(value).lower() if isinstance(value, bool) else value
            for name, value in values["env"].items()
        }
    return values


def read_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """FAILSLOW_<NAME> sets any setting. The cluster's own variables are read by `cluster`."""
    values = {
        name: environ[variable]
        for name in NAMES
        if name != "env" and environ.get(variable := f"FAILSLOW_{name.upper()}")
    }
    # Kubernetes sets REDIS_PORT to tcp://HOST:PORT when any service is called redis.
    if (port := environ.get("REDIS_PORT")) and "://" not in port:
        values.setdefault("redis_port", port)
    return values


def validate(model: type[Model], values: Mapping[str, Any]) -> Model:
    """Build `model` from those values that are its own."""
    try:
        return model.model_validate({k: v for k, v in values.items() if k in model.model_fields})
    except ValidationError as error:
        problems = (
            f"{flag(str(problem['loc'][0]))} cannot be {problem['input']!r}: "
            + problem["msg"].removeprefix("Value error, ")
            for problem in error.errors()
        )
        raise UserError(".\n".join(problems) + ".") from error
