"""Makes flags from the settings dataclasses, so the two can never differ."""

import argparse
import ast
import collections
import contextlib
import copy
import dataclasses
import difflib
import statistics
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from keras_rl_parallel.agents.agent import Agent
from keras_rl_parallel.agents.builtin import agent_class, default_agent_class
from keras_rl_parallel.agents.hints import OTHER_NAMES
from keras_rl_parallel.algorithms.base import ALGORITHMS
from keras_rl_parallel.algorithms.config import AUTO_FLAG, PRECISION
from keras_rl_parallel.common.settings import FLAG, PATHS, SIZES, Settings
from keras_rl_parallel.envs import lookup
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.devices import DEVICES

_OTHER_FLAGS = {"total_timesteps": ["--steps"], "n_timesteps": ["--steps"], "n_envs": ["--actors"]}
ENV_HELP = "A Gymnasium id, module:Id-v0, or file.py:ClassOrFunction."


class Parser(argparse.ArgumentParser):
    """Keeps errors short, and suggests the flag that was probably meant."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation would break as soon as a later flag shares it.
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        if message.startswith("argument --algorithm: invalid"):
            message += ". For one of your own, name its file with --import."
        self.exit(2, f"krp: error: {message}\nSee `{self.prog} --help`.\n")

    def refuse(self, unknown: Sequence[str]) -> NoReturn:
        word = unknown[0].partition("=")[0]
        name = word.lstrip("-").replace("-", "_")
        ours = [flag_of(own) for own, others in OTHER_NAMES.items() if name in others]
        if meant := [
            flag
            for flag in ours + _OTHER_FLAGS.get(name, [])
            if flag in self._option_string_actions
        ]:
            self.error(f"unknown argument {word}. Did you mean {' or '.join(meant)}?")
        close = difflib.get_close_matches(word, list(self._option_string_actions), n=1)
        self.error(f"unknown argument {word}." + (f" Did you mean {close[0]}?" if close else ""))


def add_flags(
    parser: argparse.ArgumentParser, title: str, fields: Iterable[dataclasses.Field[Any]]
) -> None:
    group = parser.add_argument_group(title)
    for field in fields:
        rule = field.metadata["rule"]
        default = "" if field.default is None else _shown(field.default)
        help = field.metadata["help"] + (default and f" Default: {default}.")
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": help.replace("%", "%%")}
        if rule is FLAG or rule is AUTO_FLAG:
            options["action"] = argparse.BooleanOptionalAction
        elif rule is PRECISION:
            options |= {"nargs": "?", "const": True, "metavar": "DTYPE"}
            off: Any = {
                "action": "store_false",
                "default": argparse.SUPPRESS,
                "help": argparse.SUPPRESS,
            }
            group.add_argument(flag_of(f"no_{field.name}"), dest=field.name, **off)
        elif rule is SIZES or rule is DEVICES:
            options |= {"nargs": "+", "action": Listing, "metavar": "N" if rule is SIZES else "D"}
        elif rule is PATHS:
            options |= {"nargs": "+", "metavar": "PATH"}
        elif field.name.endswith("_dir"):
            options |= {"type": _text_or_none, "metavar": "DIR"}
        else:
            options |= {"type": parse_value, "metavar": "X"}
        group.add_argument(flag_of(field.name), **options)


def _shown(default: Any) -> str:
    return " ".join(map(str, default)) if isinstance(default, tuple) else str(default)


def defaults_text(by_algorithm: dict[str, str]) -> str:
    """The defaults that are exceptions, each with its algorithm, and then the usual one."""
    usual = statistics.mode(reversed(by_algorithm.values()))
    exceptions = [f"{text} for {name}" for name, text in by_algorithm.items() if text != usual]
    return ", ".join([*exceptions, f"else {usual}"]) if exceptions else usual


def given_flags(arguments: argparse.Namespace, settings: type[Settings]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in settings.names()}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_value(text: str) -> Any:
    """The plainest reading of a flag's text. The setting's own rule then judges it."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return _text_or_none(text)


def _text_or_none(text: str) -> str | None:
    return None if text.lower() == "none" else text


class Listing(argparse.Action):
    """Takes `64 64` and `64,64` alike."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        words = " ".join(values).strip("()[]").replace(",", " ").split()
        setattr(namespace, self.dest, [parse_value(word) for word in words])


class Pairs(argparse.Action):
    """Takes `name=value` words. A value is a Python literal, or else text."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        pairs = dict(getattr(namespace, self.dest, None) or {})
        for word in values:
            name, is_pair, text = word.partition("=")
            if not (is_pair and name):
                parser.error(
                    f"{option_string} takes words like name=value. Received: {word!r:.100}"
                )
            pairs[name.replace("-", "_")] = _literal(text)
        setattr(namespace, self.dest, pairs)


def _literal(text: str) -> Any:
    word = text.capitalize() if text.lower() in ("true", "false", "none") else text
    with contextlib.suppress(ValueError, SyntaxError, TypeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.literal_eval(word)
    return text


def add_env_kwargs_flag(parser: argparse.ArgumentParser) -> None:
    help = "Arguments with which the env is made, such as size=9 map=hard."
    parser.add_argument("--env-kwargs", nargs="+", action=Pairs, metavar="NAME=X", help=help)


def add_agent_flags(parser: argparse.ArgumentParser, *, chooses_algorithm: bool = True) -> None:
    """Each setting once, in a group for the algorithms that have it."""
    help = "Default: d3qn for discrete actions, sac for continuous ones."
    if chooses_algorithm:
        parser.add_argument("--algorithm", type=str.lower, choices=sorted(ALGORITHMS), help=help)
    owners: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, algorithm in sorted(ALGORITHMS.items()):
        for field in dataclasses.fields(algorithm.config_type):
            owners[field.name][name] = field
    groups = collections.defaultdict(list)
    for fields in owners.values():
        shown = copy.copy(next(iter(fields.values())))
        if len({_shown(field.default) for field in fields.values()}) > 1:
            shown.default = defaults_text({name: _shown(f.default) for name, f in fields.items()})
        groups[", ".join(fields)].append(shown)
    for names, group in groups.items():
        add_flags(parser, f"settings of {names}", group)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """A value that no algorithm takes is refused here, before the env is made."""
    configs = [algorithm.config_type for algorithm in ALGORITHMS.values()]
    settings = {k: v for config in configs for k, v in given_flags(arguments, config).items()}
    for name, value in settings.items():
        first, *others = (config for config in configs if name in config.names())
        if not any(_takes(config, name, value) for config in others):
            first(**{name: value})
    return settings


def _takes(config: Any, name: str, value: Any) -> bool:
    with contextlib.suppress(ValueError, TypeError):
        return bool(config(**{name: value}))
    return False


def chosen_agent_class(name: str | None, spaces: Spaces) -> type[Agent[Any]]:
    return agent_class(name) if name else default_agent_class(spaces)


def add_import_flag(parser: argparse.ArgumentParser) -> None:
    help = "A .py file or a module that registers an algorithm of your own."
    parser.add_argument("--import", action="append", dest="imports", metavar="FILE", help=help)


def import_code(origin: str) -> None:
    """Import a file or a module, so that a sweep's workers can be sent what it defines."""
    is_file = origin.endswith(".py")
    module = lookup.import_origin(str(Path(origin).expanduser().resolve()) if is_file else origin)
    if is_file:  # It is loaded under a name of ours, which a worker could not import.
        cloudpickle.register_pickle_by_value(module)
