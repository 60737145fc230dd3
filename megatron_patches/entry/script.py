"""Run a script as Python would, with its opening imports ahead of its rank.

Every statement runs once, in the script's order. The exception is one that only notes the time or
the rank, as those of pretrain_gpt.py do: it waits for the rank, and the imports pass it.
"""

import __future__

import ast
import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType
from typing import Any

from failslow.errors import UserError
from failslow.system import rank_variables
from megatron_patches.entry.rank_watch import CLOCKS
from megatron_patches.patching.import_hook import after_import

_CLOCKS = {*CLOCKS, "now"}
# Nothing that is imported later can tell whether these have been called.
_HARMLESS = {
    *("int", "float", "str", "bool", "print", "os.environ", "os.environ.get", "os.getenv"),
    *("warnings.filterwarnings", "warnings.simplefilter", "datetime.datetime", "datetime.now"),
    *("datetime.datetime.now", *_CLOCKS, *(f"time.{clock}" for clock in _CLOCKS)),
}
_IMPORTS = (ast.Import, ast.ImportFrom)
_MEGATRON = "megatron.training"
_ABSENT = object()


class Script:
    def __init__(self, command: Sequence[str]) -> None:
        self._module_name = command[1] if command[0] == "-m" else None
        self._path = command[0]
        self._main = ModuleType("__main__")
        self._waiting: list[tuple[CodeType, dict[str, Any]]] = []
        self._waiting_names: set[str] = set()
        self._has_rank = False
        self._flags = 0
        sys.argv = ["-m", *command[2:]] if self._module_name else list(command)
        home = os.getcwd() if self._module_name else os.path.dirname(os.path.realpath(self._path))
        sys.path.insert(0, home)

    def run(self, await_rank: Callable[[str], None], note_file: Callable[[str], None]) -> None:
        """`await_rank` takes the reason, and returns in a worker. It may be called again."""
        source = self._open()
        if source is None:
            await_rank("the script is not a source file")
            if self._module_name:
                runpy.run_module(self._module_name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(self._path, run_name="__main__")
            return
        note_file(self._path)
        whole = compile(source, self._path, "exec", dont_inherit=True)
        self._flags = whole.co_flags & __future__.annotations.compiler_flag
        body = ast.parse(source, self._path).body
        opening = _opening_length(body)
        # Some scripts import Megatron only in their main function.
        count = len(body) if any(map(_imports_megatron, body[opening:])) else opening
        for index, statement in enumerate(body[:count]):
            if index == opening:
                after_import(_MEGATRON, lambda: await_rank(""))
            code = self._compile([statement], index)
            if not self._has_rank and can_wait(statement, self._waiting_names):
                self._waiting.append((code, dict(vars(self._main))))
                self._waiting_names |= _names(statement, ast.Store)
                continue
            if why := self._needs_rank(statement):
                await_rank(f"{self._path}:{statement.lineno} {why}")
            exec(code, vars(self._main))
        rest = self._compile(body[count:], count)
        await_rank("the script's opening imports do not include it")
        exec(rest, vars(self._main))

    def catch_up(self) -> None:
        """Call once the rank is known. Each waiting statement sees the names as they were."""
        self._has_rank = True
        names = vars(self._main)
        results: dict[str, Any] = {}
        for code, then in self._waiting:
            scope = then | results
            exec(code, scope)
            for name in self._waiting_names & scope.keys():
                if names.get(name, _ABSENT) is results.get(name, then.get(name, _ABSENT)):
                    names[name] = scope[name]
                results[name] = scope[name]
        self._waiting.clear()

    def _needs_rank(self, statement: ast.stmt) -> str | None:
        if _names(statement, ast.expr_context) & self._waiting_names:
            return "depends on the rank or the time"
        if _reads_clock(statement):
            return "reads the clock"
        if _MEGATRON in sys.modules and not _imports(statement):
            return "follows the imports"
        return None

    def _compile(self, statements: list[ast.stmt], index: int) -> CodeType:
        # Only the first statement of the file can be its docstring.
        lead = [ast.Pass(lineno=1, col_offset=0)] if index and _is_text(statements) else []
        module = ast.Module([*lead, *statements], [])
        return compile(module, self._path, "exec", self._flags, dont_inherit=True)

    def _open(self) -> bytes | None:
        """Make the module `__main__`, and return its source if it has one."""
        names = vars(self._main)
        names |= {"__builtins__": builtins, "__cached__": None, "__annotations__": {}}
        sys.modules["__main__"] = self._main
        if self._module_name:
            spec = importlib.util.find_spec(self._module_name)
            if spec and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(f"{self._module_name}.__main__")
            if not spec or not spec.origin:
                raise UserError(f"There is no module {self._module_name}. Set PYTHONPATH.")
            sys.argv[0] = self._path = spec.origin
            names |= {"__spec__": spec, "__package__": spec.parent, "__loader__": spec.loader}
            names["__cached__"] = spec.cached
        else:
            self._path = os.path.join(os.getcwd(), self._path)
            names["__loader__"] = importlib.machinery.SourceFileLoader("__main__", self._path)
        names["__file__"] = self._path
        if not os.path.isfile(self._path) or self._path.endswith(".pyc"):
            return None
        with open(self._path, "rb") as file:
            return file.read()


def can_wait(statement: ast.stmt, waiting_names: set[str]) -> bool:
    """Whether it depends on the time or the rank, and does nothing that an import could see."""
    nodes = list(ast.walk(statement))
    for node in nodes:
        if isinstance(node, ast.stmt) and not isinstance(node, ast.Assign | ast.If | ast.Expr):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            return False
        used = node.func if isinstance(node, ast.Call) else node
        if isinstance(node, ast.Call | ast.Attribute) and ast.unparse(used) not in _HARMLESS:
            return False
        if isinstance(node, ast.Lambda):
            return False
    names_rank = any(isinstance(n, ast.Constant) and n.value in rank_variables.ALL for n in nodes)
    uses_waiting = bool(_names(statement, ast.Load) & waiting_names)
    return names_rank or uses_waiting or _reads_clock(statement)


def _opening_length(body: list[ast.stmt]) -> int:
    """The statements up to the last import. What is under `if __name__ ...` is the program."""
    count = 0
    for index, statement in enumerate(body):
        if isinstance(statement, ast.If) and "__name__" in _names(statement.test, ast.Load):
            break
        if _imports(statement):
            count = index + 1
    return count


def _imports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Try | ast.If | ast.With):
        return any(map(_imports, statement.body))
    return isinstance(statement, _IMPORTS)


def _imports_megatron(statement: ast.stmt) -> bool:
    imports = (node for node in ast.walk(statement) if isinstance(node, _IMPORTS))
    return any(_MEGATRON in ast.unparse(node).replace(" import ", ".") for node in imports)


def _reads_clock(statement: ast.stmt) -> bool:
    called = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    defines = isinstance(statement, ast.FunctionDef | ast.ClassDef)
    return not defines and any(ast.unparse(each).rpartition(".")[2] in _CLOCKS for each in called)


def _names(tree: ast.AST, use: type) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _is_text(statements: list[ast.stmt]) -> bool:
    return ast.get_docstring(ast.Module(statements, [])) is not None
