"""`krp doctor`: which devices to train on, and whether an env is sound."""

import argparse
import platform
import statistics
from typing import Any

from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.agents.builtin import default_agent_class
from keras_rl_parallel.cli.flags import (
    ENV_HELP,
    add_agent_flags,
    add_env_kwargs_flag,
    chosen_agent_class,
    given_settings,
)
from keras_rl_parallel.common import machine
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.console import say
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.text import counted, short_duration
from keras_rl_parallel.common.version import VERSION
from keras_rl_parallel.doctor.env_check import EnvReport, check_env
from keras_rl_parallel.doctor.gpus import find_gpus, why_unusable
from keras_rl_parallel.doctor.verify import MOST_DIFFERENCE, UPDATES, verify
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.devices import gpu_names
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.plan import Measurements, make_plan

_PLANNED_STEPS = 100_000
_TIMED_SECONDS = 1.0
_FOUR_CHOICES = DiscreteActions((4,), (0,))
_TYPICAL_SPACES = {
    "8 numbers": Spaces(ArraySpec((8,), "float32"), _FOUR_CHOICES),
    "32 numbers": Spaces(ArraySpec((32,), "float32"), BoxActions((-1,) * 6, (1,) * 6, (6,))),
    "four 84x84 frames": Spaces(ArraySpec((4, 84, 84), "uint8", is_pixels=True), _FOUR_CHOICES),
}


def add_doctor(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="Check the machine, its GPUs, and an env.",
        description="List the devices, time an update on each, and check and time an env.",
        usage="krp doctor [ENV] [options]",
    )
    parser.add_argument("env", nargs="?", metavar="ENV", help=ENV_HELP)
    parser.add_argument(
        "--verify",
        action="store_true",
        help="Check that the CPU, one GPU and all GPUs give the same weights.",
    )
    add_env_kwargs_flag(parser)
    add_agent_flags(parser)
    parser.set_defaults(run=_doctor, parser=parser)


def _doctor(arguments: argparse.Namespace) -> None:
    settings = given_settings(arguments)
    if arguments.env is None and (settings or arguments.algorithm or arguments.env_kwargs):
        raise ValueError("An algorithm and its settings are timed on an env. Name one too.")
    if arguments.verify and arguments.env:
        raise ValueError("`--verify` uses networks of its own. Leave out the env.")
    say(
        f"krp {VERSION}, Python {platform.python_version()}, {platform.platform(terse=True)}, "
        f"{machine.usable_cores()} cores, "
        f"{machine.total_memory() / 1e9:.1f} GB of memory"
    )
    if arguments.env is None:
        _show_devices()
        if arguments.verify:
            _verify()
            return
        for name, spaces in _TYPICAL_SPACES.items():
            _time_updates(default_agent_class(spaces), spaces, name, {})
        return
    env = EnvSource.of(arguments.env).with_kwargs(arguments.env_kwargs).inspect()
    report = _show_env(env)
    algorithm = chosen_agent_class(arguments.algorithm, env.spaces)
    _show_devices()
    seconds = _time_updates(algorithm, env.spaces, env.source.name, settings)
    ratio = run_of(algorithm(env.spaces, **settings)).algorithm.updates_per_step
    _suggest_actors(env, report, seconds * ratio)


def _show_devices() -> None:
    gpu_names()  # Starts TensorFlow quietly.
    physical = tf.config.list_physical_devices("GPU")
    say(f"\nTensorFlow {tf.version.VERSION} and Keras {keras.version()} see:\n  CPU")
    for number, gpu in enumerate(physical):
        details = tf.config.experimental.get_device_details(gpu)
        say(f"  GPU {number}: {details.get('device_name', gpu.name)}")
    hardware = find_gpus()
    if len(hardware.names) > len(physical):
        say(f"It can use {len(physical)} of this machine's GPUs: {'; '.join(hardware.names)}")
        for cause in why_unusable(hardware, is_cuda_build=tf.test.is_built_with_cuda()):
            say(f"  {cause}")
    elif not physical:
        say("This machine has no NVIDIA GPU.")
    else:
        say(f"The driver lists: {'; '.join(hardware.names) or 'no NVIDIA GPU'}")


def _time_updates(algorithm: Any, spaces: Spaces, name: str, settings: dict[str, Any]) -> float:
    """Return the seconds on the fastest devices."""
    say(f"\nOne update of {algorithm.__name__} on {name}:")
    choice = run_of(algorithm(spaces, seed=0, **settings)).new_choice()
    times = choice.time_all(_TIMED_SECONDS)
    for line in [
        *(f"on {where}: {short_duration(s)}" for where, s in times.items()),
        *choice.failures,
    ]:
        say(f"  {line}")
    if len(times) > 1:
        say(f"  A long run with these settings now uses {min(times, key=times.__getitem__)}.")
    return min(times.values())


def _verify() -> None:
    say(f"\nThe same {UPDATES} updates on each, and how far the weights end from the CPU's:\n")
    say("| Network | On | An update | Difference | Result |\n|---|---|---|---|---|")
    failed = 0
    for check in verify():
        cells = [check.network, check.learner, "", ""]
        if check.seconds is not None:
            cells[2:] = short_duration(check.seconds), f"{check.difference:.1e}"
        result = "; ".join(["ok" if check.has_passed else "FAILED", *check.notes])
        say(f"| {' | '.join(cells)} | {result.replace('|', '/')} |")
        failed += not check.has_passed
    say(f"\nA difference is a share of the largest change. Up to {MOST_DIFFERENCE} is rounding.")
    if failed:
        raise RunError(
            f"{counted(failed, 'check')} failed. Please paste all of this into a bug report, and "
            'meanwhile train with `devices="cpu"` or on devices that passed.'
        )


def _show_env(env: InspectedEnv) -> EnvReport:
    say(f"\n{env.source.name} has {env.spaces}.")
    report = check_env(env)
    say(f"  It kept its contract for {report.steps:,} random steps.")
    say(
        f"  A step takes {short_duration(report.step_seconds)} and a reset "
        f"{short_duration(report.reset_seconds)}, using {report.busy_share:.0%} of a core."
    )
    if report.episode_lengths:
        say(f"  Random episodes last {statistics.fmean(report.episode_lengths):.0f} steps.")
    for finding in report.findings:
        say(f"  Warning: {finding}")
    return report


def _suggest_actors(env: InspectedEnv, report: EnvReport, learner_seconds_per_step: float) -> None:
    facts = Measurements(
        budget=Budget(_PLANNED_STEPS, None),
        episode_limit=env.limit or max(report.episode_lengths, default=None),
        step_seconds=report.step_seconds,
        busy_share=report.busy_share,
        learner_seconds_per_step=learner_seconds_per_step,
        steps_per_block=_PLANNED_STEPS,
        buffer_size=_PLANNED_STEPS,
        cores=machine.usable_cores(),
        actors_that_fit=1 + machine.free_memory() // (2 * report.actor_bytes),
        is_local=not report.can_copy,
        can_copy=report.can_copy,
        vector_size=env.vector_size,
    )
    plan = make_plan(FitOptions(steps=_PLANNED_STEPS), facts)
    resets = report.reset_seconds / statistics.fmean(report.episode_lengths or [_PLANNED_STEPS])
    env_seconds = (report.step_seconds + resets) / plan.actors
    slower = "env" if env_seconds > learner_seconds_per_step else "learner"
    say(
        f"\nSuggested: --actors {plan.actors * report.can_copy} --envs-per-actor "
        f"{plan.envs_per_actor}, for up to {1 / max(env_seconds, learner_seconds_per_step):,.1f} "
        f"steps a second. The {slower} sets that pace."
    )
