"""Read a YAML file's nodes. A plain load would drop a repeated key and turn 0022 into 18."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from failslow.errors import UserError

_MERGE, _NULL = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"
_PLAIN_TAGS = yaml.SafeLoader.yaml_constructors.keys() | {_MERGE, "tag:yaml.org,2002:value"}


def read_root(path: Path) -> yaml.Node | None:
    try:
        return yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a secret.
        parts = ((error.context, error.context_mark), (error.problem, error.problem_mark))
        problem = "\n".join(
            f"line {mark.line + 1}, column {mark.column + 1}: {text}" if mark else text
            for text, mark in parts
            if text
        )
        raise UserError(f"{path} is not valid YAML. Fix this:\n{problem}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Save it as UTF-8 text:\n{error}") from error


def is_null(node: yaml.Node) -> bool:
    return node.tag == _NULL


def entries(path: Path, node: yaml.Node, name_of: Callable[[str], str]) -> dict[str, yaml.Node]:
    """A mapping's values by `name_of` their keys, with what `<<` merges in."""
    if not isinstance(node, yaml.MappingNode) or not all(
        isinstance(key, yaml.ScalarNode) for key, _ in node.value
    ):
        raise UserError(
            f"{path} must hold lines of the form `name: value` from line {line_of(node)} on, "
            "such as `tp: 2`."
        )
    merged: dict[str, yaml.Node] = {}
    own: dict[str, yaml.Node] = {}
    lines: dict[str, int] = {}
    for key, value in node.value:
        if key.tag == _MERGE:
            for source in reversed(value.value) if value.id == "sequence" else [value]:
                merged |= entries(path, source, name_of)
        elif (name := name_of(key.value)) in own:
            raise UserError(
                f"{path} sets {key.value} twice, on lines {lines[name]} and {line_of(key)}. "
                "Remove one."
            )
        else:
            own[name], lines[name] = value, line_of(key)
    return merged | own


def as_typed(path: Path, name: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(
            f"{path} gives {name} a list or a mapping, on line {line_of(node)}. "
            "Give it one value, in quotes."
        )
    if node.tag not in _PLAIN_TAGS:
        raise UserError(
            f"{path} gives {name} a YAML tag, on line {line_of(node)}. Put its value in quotes."
        )
    return node.value


def as_yaml_reads_it(path: Path, name: str, node: yaml.Node) -> Any:
    """Or as typed, where it only looks like a number or a date."""
    text = as_typed(path, name, node)
    if node.tag.endswith((":int", ":float", ":bool")):
        try:
            return yaml.SafeLoader("").construct_object(node)
        except (ValueError, LookupError, yaml.YAMLError):
            pass
    return text


def line_of(node: yaml.Node) -> int:
    return node.start_mark.line + 1
