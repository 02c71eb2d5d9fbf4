"""What can be told of a user's functions from their code, without running it."""

import dis
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from keras_rl_parallel.common.user_code import is_users_module
from keras_rl_parallel.envs.object_graph import module_of, names_in

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Reach(NamedTuple):
    """All that some functions may come to, and perhaps more."""

    functions: list[FunctionType]
    names: frozenset[str]  # Of attributes and globals.
    globals: dict[str, Any]  # Those of closures too.

    @property
    def instructions(self) -> list[dis.Instruction]:
        """Apart from those of constructors, which set the attributes of new objects."""
        functions = (each for each in self.functions if each.__name__ != "__init__")
        return [each for function in functions for each in dis.get_instructions(function)]

    @property
    def ignores_an_argument(self) -> bool:
        codes = (each.__code__ for each in self.functions if each.__name__[:2] != "__")
        return any(
            set(code.co_varnames[1 : code.co_argcount]) - _variables_in(code) for code in codes
        )

    def attributes_set(self, *, to_zero: bool = False) -> set[str]:
        each = self.instructions
        return {
            store.argval
            for value, store in zip([*each[:1] * 2, *each], each, strict=False)
            if store.opname == "STORE_ATTR" and (not to_zero or _is_zero(value))
        }

    def members_read_from(self, name: str) -> set[str]:
        """Each `x` in `self.name.x`, or in `self.name.unwrapped.x`."""
        loads = [each for each in self.instructions if each.argval != "unwrapped"]
        pairs = itertools.pairwise(loads)
        return {b.argval for a, b in pairs if a.argval == name and b.opname in _ATTRIBUTE_LOADS}


def reach_of(first: Iterable[Any], classes: Iterable[type]) -> Reach:
    """A name is taken to stand for the methods of that name in any of the classes."""
    functions: list[FunctionType] = []
    names, found = set[str](), dict[str, Any]()
    classes = {base for kind in classes for base in kind.__mro__ if module_of(base) != "builtins"}
    waiting = [*first]
    while waiting:
        function = function_in(waiting.pop())
        if function is None or function in functions:
            continue
        functions.append(function)
        names |= (own := names_in(function.__code__))
        own |= {"__len__", "__getitem__", "__call__"}
        waiting += [vars(kind)[name] for kind in classes for name in own & vars(kind).keys()]
        found |= (values := dict(_outer_values(function, own)))
        for value in values.values():
            is_definition = isinstance(value, type) or function_in(value)
            if is_definition and is_users_module(module_of(value)):
                waiting += vars(value).values() if isinstance(value, type) else [value]
    return Reach(functions, frozenset(names), found)


def function_in(value: Any) -> FunctionType | None:
    """The plain function behind a method, a property, a partial or a `tf.function`."""
    for name in ("python_function", "__func__", "fget", "func"):
        if not isinstance(value, ModuleType) and inspect.getattr_static(value, name, None):
            return function_in(getattr(value, name))
    return value if isinstance(value, FunctionType) else None


def may_return_a_value(method: Any) -> bool:
    if (function := function_in(method)) is None:
        return False  # Such as a deque's `append`.
    for before, each in itertools.pairwise(dis.get_instructions(function)):
        constant = each if each.opname == "RETURN_CONST" else before
        is_none = constant.opname.endswith("_CONST") and constant.argval is None
        if each.opname.startswith("RETURN_") and not is_none:
            return True
    return False


def variables_set_by(code: CodeType) -> set[str]:
    """The local and global variables that it assigns."""
    stores = (each for each in dis.get_instructions(code) if each.opname.startswith("STORE_"))
    names = (each.argval for each in stores if each.opname != "STORE_ATTR")
    return {name for name in names if isinstance(name, str)}


def variables_updated_by(code: CodeType) -> set[str]:
    """The variables that it assigns after reading them, with no other assignment in between."""
    updated, read = set[str](), set[str]()
    for each in dis.get_instructions(code):
        # Later versions of Python have instructions that do two of these.
        actions = re.findall(r"(LOAD|STORE)_(?:FAST|GLOBAL|DEREF)", each.opname)
        names = each.argval if isinstance(each.argval, tuple) else [each.argval]
        for action, name in zip(actions, names, strict=False):
            if action == "LOAD":
                read.add(name)
            else:
                updated |= read & {name}
                read = set()
    return updated


def _variables_in(code: CodeType) -> set[Any]:
    """Later versions of Python have instructions that name two."""
    named = (each.argval for each in dis.get_instructions(code) if "_FAST" in each.opname)
    return {name for each in named for name in (each if isinstance(each, tuple) else [each])} | {
        *code.co_cellvars
    }


def _is_zero(instruction: dis.Instruction) -> bool:
    is_constant = instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    return is_constant and instruction.argval in (0, (0, 0))


def _outer_values(function: FunctionType, names: set[str]) -> Iterator[tuple[str, Any]]:
    scope = function.__globals__
    yield from ((name, scope[name]) for name in names & scope.keys())
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__" and cell != type(cell)():
            yield name, cell.cell_contents
