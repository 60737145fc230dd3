"""Settings by name: as flags, from the environment, and their validation."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from failslow.config.settings import Settings, TrainerSettings
from failslow.errors import UserError

FIELDS = Settings.model_fields | TrainerSettings.model_fields
# Kubernetes sets NAME_PORT for each Service, and one may be called redis or failslow-metrics.
_SERVICE_LINK = re.compile(r"\w+_PORT=(tcp|udp|sctp)://")

Model = TypeVar("Model", bound=BaseModel)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """FAILSLOW_<NAME> sets any setting. The cluster's own variables are read by `cluster`."""
    variables = [("redis_port", "REDIS_PORT")]
    variables += [(name, f"FAILSLOW_{name.upper()}") for name in FIELDS if name != "env"]
    return {
        name: value
        for name, variable in variables
        if (value := environ.get(variable)) and not _SERVICE_LINK.match(f"{variable}={value}")
    }


def validate(model: type[Model], values: Mapping[str, Any]) -> Model:
    """Build `model` from those values that are its own."""
    try:
        return model.model_validate({k: v for k, v in values.items() if k in model.model_fields})
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name, why = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
            value = repr(problem["input"]) if FIELDS[name].repr else "what was given"
            problems.append(f"{flag(name)} cannot be {value}: {why}")
        raise UserError(".\n".join(problems) + ".") from error
