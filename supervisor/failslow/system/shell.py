"""Run an operator's shell command without showing it in `ps`, as it may hold a token."""

_VARIABLE = "FAILSLOW_SHELL_COMMAND"


def hidden_shell(command: str) -> tuple[list[str], dict[str, str]]:
    """What to run, and the variables to add to its environment."""
    return ["/bin/sh", "-c", f'eval "unset {_VARIABLE}; ${_VARIABLE}"'], {_VARIABLE: command}
