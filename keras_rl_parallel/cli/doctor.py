"""`krp doctor`: which devices to train on, and whether an env is sound."""

import argparse
import platform
import statistics
from typing import Any

from keras_rl_parallel.agents.builtin import default_agent_class
from keras_rl_parallel.cli.flags import (
    ENV_HELP,
    add_agent_flags,
    chosen_agent_class,
    given_settings,
)
from keras_rl_parallel.common import machine
from keras_rl_parallel.common.backend import keras, suppressed_stderr, tf
from keras_rl_parallel.common.console import say
from keras_rl_parallel.common.version import VERSION
from keras_rl_parallel.doctor.env_check import EnvReport, check_env
from keras_rl_parallel.doctor.gpus import find_gpus, why_unusable
from keras_rl_parallel.doctor.timing import seconds_per_update
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.devices import strategy_on
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.plan import Measurements, make_plan

_PLANNED_STEPS = 100_000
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
    add_agent_flags(parser)
    parser.set_defaults(run=_doctor, parser=parser)


def _doctor(arguments: argparse.Namespace) -> None:
    settings = given_settings(arguments)
    if arguments.env is None and (settings or arguments.algorithm):
        raise ValueError("An algorithm and its settings are timed on an env. Name one too.")
    say(
        f"krp {VERSION}, Python {platform.python_version()}, {machine.usable_cores()} cores, "
        f"{machine.total_memory() / 1e9:.1f} GB of memory"
    )
    if arguments.env is None:
        choices = _show_devices()
        for name, spaces in _TYPICAL_SPACES.items():
            _time_updates(default_agent_class(spaces), spaces, name, choices, {})
        return
    env = EnvSource.of(arguments.env).inspect()
    report = _show_env(env)
    algorithm = chosen_agent_class(arguments.algorithm, env.spaces)
    seconds = _time_updates(algorithm, env.spaces, env.source.name, _show_devices(), settings)
    _suggest_actors(
        env, report, seconds * algorithm(env.spaces, **settings).config.updates_per_step
    )


def _show_devices() -> list[list[str]]:
    """Return the sets of devices that are worth timing."""
    with suppressed_stderr():
        physical, gpus = (
            tf.config.list_physical_devices("GPU"),
            tf.config.list_logical_devices("GPU"),
        )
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
    numbers = [str(number) for number in range(len(gpus))]
    return [["cpu"], *[numbers[:1]] * (len(gpus) > 0), *[numbers] * (len(gpus) > 1)]


def _time_updates(
    algorithm: Any, spaces: Spaces, name: str, choices: list[list[str]], settings: dict[str, Any]
) -> float:
    """Return the seconds on the fastest devices."""
    say(f"\nOne update of {algorithm.__name__} on {name}:")
    times = {}
    for devices in choices:
        flag = f"--devices {' '.join(devices)}"
        agent = algorithm(spaces, strategy=strategy_on(devices), seed=0, **settings)
        try:
            times[flag] = seconds_per_update(agent)
            say(f"  {flag}: {_duration(times[flag])}")
        except tf.errors.OpError as error:
            if not times:
                raise
            say(f"  {flag}: failed with {type(error).__name__}: {error.message[:500]}")
    best = min(times, key=lambda flag: times[flag])
    if len(choices) > 1:
        is_default = best == f"--devices {' '.join(choices[-1])}"
        say(f"  Fastest: {best}" + (", which is the default." if is_default else ". Pass that."))
    return times[best]


def _show_env(env: InspectedEnv) -> EnvReport:
    say(f"\n{env.source.name} has {env.spaces}.")
    report = check_env(env)
    say(f"  It kept its contract for {report.steps:,} random steps.")
    say(
        f"  A step takes {_duration(report.step_seconds)} and a reset "
        f"{_duration(report.reset_seconds)}, using {report.busy_share:.0%} of a core."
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


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
