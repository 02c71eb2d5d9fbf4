"""The flags that several commands share: an env, an algorithm and its settings."""

import argparse
import collections
import copy
import dataclasses
from typing import Any

from keras_rl_parallel.agents.algorithms import ALGORITHMS
from keras_rl_parallel.cli.flags import add_flags, given_flags

ENV_HELP = "A Gymnasium id, module:Id-v0, or file.py:ClassOrFunction."


def add_agent_flags(parser: argparse.ArgumentParser, *, chooses_algorithm: bool = True) -> None:
    """Each setting once, in a group for the algorithms that have it."""
    help = "Default: d3qn for discrete actions, sac for continuous ones."
    if chooses_algorithm:
        parser.add_argument("--algorithm", type=str.lower, choices=ALGORITHMS, help=help)
    owners: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, algorithm in ALGORITHMS.items():
        for field in dataclasses.fields(algorithm._config_type):
            owners[field.name][name] = field
    groups = collections.defaultdict(list)
    for fields in owners.values():
        shown, last = copy.copy(next(iter(fields.values()))), [*fields.values()][-1]
        if shown.default != last.default:
            shown.default = f"{shown.default} for d3qn, else {last.default}"
        groups[", ".join(fields)].append(shown)
    for names, group in groups.items():
        add_flags(parser, f"settings of {names}", group)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    configs = [algorithm._config_type for algorithm in ALGORITHMS.values()]
    settings: dict[str, Any] = {}
    for config in configs:
        settings |= given_flags(arguments, config)
        config(**given_flags(arguments, config))  # A bad value is refused before the env is made.
    return settings
