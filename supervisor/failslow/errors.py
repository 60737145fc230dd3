"""Errors that are shown to people without a traceback."""


class UserError(Exception):
    """Bad input. The message names the cause and the fix; a command exits 2 on it."""


class Refusal(Exception):
    """A request that the job cannot take. The message says why; training goes on untouched."""
