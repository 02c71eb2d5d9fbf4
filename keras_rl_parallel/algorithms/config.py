"""The settings that algorithms share."""

import dataclasses
import sys
import warnings
from collections.abc import Sequence
from typing import Any, TypedDict

from keras_rl_parallel.common import internals, limits
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.internals import safe_mode
from keras_rl_parallel.common.settings import (
    FLAG,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    SIZES,
    Rule,
    Settings,
    number,
    one_of,
    setting,
    whole,
)

_OPTIMIZER_NAMES = one_of(
    "adam", "adamw", "adamax", "nadam", "rmsprop", "sgd", "adagrad", "adadelta", "lion", "lamb"
)
_KERAS_OBJECTS = ("learning_rate", "critic_learning_rate", "optimizer")


def _learning_rate(value: Any) -> Any:
    schedule = "keras" in sys.modules and keras.optimizers.schedules.LearningRateSchedule
    return value if schedule and isinstance(value, schedule) else POSITIVE.convert(value)


def _optimizer(value: Any) -> Any:
    if isinstance(value, str):
        return _OPTIMIZER_NAMES.convert(value.lower())
    if "keras" in sys.modules and isinstance(value, keras.optimizers.Optimizer):
        return value
    raise TypeError


def _precision(value: Any) -> Any:
    return value if value in ("float16", "bfloat16") else FLAG.convert(value)


_UPDATES = number(
    f"a number above 0 and at most {limits.MOST_UPDATES_PER_STEP:,}",
    lambda value: 0 < value <= limits.MOST_UPDATES_PER_STEP,
)
LEARNING_RATE = Rule("a number above 0 or a Keras schedule", _learning_rate)
AUTO_FLAG = FLAG.or_("auto")
PRECISION = Rule("True, False, 'float16' or 'bfloat16'", _precision)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommonConfig(Settings):
    """An agent keeps its settings as `config`: a frozen `krp.D3QNConfig`, `krp.PPOConfig`,
    `krp.DDPGConfig`, `krp.TD3Config` or `krp.SACConfig`. Some defaults follow the spaces.
    """

    hidden: tuple[int, ...] = setting(
        (128, 128), SIZES, "Sizes of the default network's hidden layers."
    )
    layer_normalization: bool = setting(
        False, FLAG, "Normalize the default networks' hidden layers, which steadies many updates."
    )
    learning_rate: Any = setting(
        1e-3,
        LEARNING_RATE,
        "The optimizer's step size, or a Keras schedule over updates.",
    )
    gamma: float = setting(0.99, FRACTION, "Discount for each step.")
    gamma_start: float | None = setting(
        0.95,
        FRACTION.or_(None),
        "The discount early in a run whose episodes differ only in return. It rises to `gamma`. "
        "The default is None if you give `gamma`.",
    )
    batch_size: int = setting(
        128, whole(1, limits.LARGEST_BATCH), "Steps in an update, over all replicas."
    )
    max_grad_norm: float | None = setting(
        10.0, POSITIVE.or_(None), "Clip the summed gradient to this global norm."
    )
    weight_decay: float = setting(
        0.05,
        NOT_NEGATIVE,
        "Each update shrinks the kernels by this share of the learning rate. The default is 0 if "
        "you give an `optimizer`.",
    )
    optimizer: Any = setting(
        "adam",
        Rule(f"a Keras optimizer or {_OPTIMIZER_NAMES.expected}", _optimizer),
        "An optimizer's name, or a Keras optimizer, which brings its own learning rate.",
    )
    reward_scale: float | str = setting(
        "auto",
        POSITIVE.or_("auto"),
        "Multiplies rewards for learning. Auto follows the size of the values, and the model gives "
        "them in the env's units. Reported returns are always the env's own.",
    )
    normalize_observations: bool | str = setting(
        "auto",
        AUTO_FLAG,
        "Standardize observations by running statistics, inside the model. With auto, a network of "
        "your own goes on taking raw observations; with True, it sees standardized ones.",
    )
    mixed_precision: bool | str = setting(
        False,
        PRECISION,
        "Train the wide layers in float16 or bfloat16. True picks the one that the GPU has.",
    )
    learner: str = setting(
        "auto",
        one_of("auto", "native", "tensorflow"),
        'What runs the updates: "native" or "tensorflow". Auto is native on a CPU, if it can be.',
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentConfig(CommonConfig):
    """The settings of an algorithm that learns from a replay."""

    buffer_size: int | str = setting(
        "auto",
        whole(32).or_("auto"),
        "Steps that the replay holds. Auto is 100,000, or what fits in a quarter of the memory.",
    )
    warmup_steps: int | str = setting(
        "auto",
        whole(0).or_("auto"),
        "Steps before the first update. Auto is a tenth of the budget, at most 1,000.",
    )
    updates_per_step: float = setting(0.5, _UPDATES, "Updates for each env step after the warm-up.")
    extra_updates: bool = setting(
        True,
        FLAG,
        "Use the time that a slow env leaves idle for up to four times as many updates. The "
        "default is False if you give `updates_per_step` or a `preset`.",
    )
    n_step: int | str = setting(
        "auto",
        whole(1, limits.LONGEST_N_STEP).or_("auto"),
        "Rewards summed before bootstrapping. Auto is 3, and with D3QN or the preset it stops "
        "short of an action that the agent would no longer take.",
    )
    prioritized: bool = setting(True, FLAG, "Sample steps with large TD errors more often.")
    priority_exponent: float = setting(
        0.6, FRACTION, "How strongly errors set priorities (alpha); 0 is uniform."
    )
    importance_exponent: float = setting(
        1.0, FRACTION, "How fully importance weights undo the priorities' bias (beta)."
    )
    recent_share: float = setting(
        0.0,
        number("a number from 0 to below 1", lambda value: 0 <= value < 1),
        "The share of each batch that is drawn from the newest fifth of the replay.",
    )
    tau: float = setting(
        1.0,
        number("a number above 0 and at most 1", lambda value: 0 < value <= 1),
        "How far a target update moves the target network; 1 copies.",
    )
    epsilon_start: float = setting(1.0, FRACTION, "The chance of a random action at step 0.")
    epsilon_end: float = setting(0.02, FRACTION, "The chance of a random action after the decay.")
    epsilon_decay_steps: int | str = setting(
        "auto",
        whole(0).or_("auto"),
        "Steps over which epsilon falls linearly. Auto is a fifth of the run's budget.",
    )
    max_action_repeat: int = setting(
        30, whole(1), "The most steps for which one random action is repeated."
    )
    preset: str | None = setting(
        None,
        one_of("sample_efficient", None),
        "Other defaults. With sample_efficient, more work makes up for few steps of a slow env.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentConfig(CommonConfig):
    """The settings of an algorithm that can have a memory."""

    recurrent: str | None = setting(
        None,
        one_of("lstm", "gru", None),
        'Give the default network a memory of the episode so far: "lstm" or "gru".',
    )
    recurrent_units: int = setting(
        64, whole(1, limits.MOST_RECURRENT_UNITS), "The size of that memory."
    )
    sequence_length: int = setting(
        64,
        whole(2, limits.LONGEST_SEQUENCE),
        "Steps in a row that a memory is trained on. Make it twice the longest gap to remember.",
    )


def reward_factor(config: CommonConfig) -> float:
    """What a loss multiplies rewards by. With "auto", batches arrive in the learner's units."""
    return 1.0 if isinstance(config.reward_scale, str) else config.reward_scale


def with_default(name: str, default: Any) -> Any:
    """A field of `AgentConfig`, for an algorithm that starts from another value."""
    return dataclasses.field(
        default=default, metadata=AgentConfig.__dataclass_fields__[name].metadata
    )


class CommonSettings(TypedDict, total=False):
    """`CommonConfig` as keyword arguments, for editors and type checkers."""

    hidden: Sequence[int]
    layer_normalization: bool
    learning_rate: Any
    gamma: float
    gamma_start: float | None
    batch_size: int
    max_grad_norm: float | None
    weight_decay: float
    optimizer: Any
    reward_scale: float | str
    normalize_observations: bool | str
    mixed_precision: bool | str
    learner: str


class AgentSettings(CommonSettings, total=False):
    buffer_size: int | str
    warmup_steps: int | str
    updates_per_step: float
    extra_updates: bool
    n_step: int | str
    prioritized: bool
    priority_exponent: float
    importance_exponent: float
    recent_share: float
    tau: float
    epsilon_start: float
    epsilon_end: float
    epsilon_decay_steps: int | str
    max_action_repeat: int
    preset: str | None


class RecurrentSettings(CommonSettings, total=False):
    recurrent: str | None
    recurrent_units: int
    sequence_length: int


def to_json(config: CommonConfig) -> dict[str, Any]:
    stored = config.as_dict()
    if not isinstance(config.optimizer, str):
        del stored["learning_rate"]
    for name in _KERAS_OBJECTS:
        if not isinstance(stored.get(name), str | float | None):
            try:
                pattern = internals.decay_pattern(stored[name])
                stored[name] = keras.saving.serialize_keras_object(stored[name])
                stored[name] |= {"without_decay": pattern.pattern} if pattern else {}
            except (NotImplementedError, TypeError):
                stored[name] = {"class_name": type(stored[name]).__name__}
    return stored


def from_json(stored: dict[str, Any], custom_objects: dict[str, Any] | None) -> dict[str, Any]:
    """Settings as keyword arguments. Only Keras's own classes and `custom_objects` are built."""
    settings = dict(stored)
    for name in _KERAS_OBJECTS:
        if isinstance(described := settings.get(name), dict):
            try:
                with safe_mode():
                    settings[name] = keras.saving.deserialize_keras_object(
                        described, custom_objects
                    )
                if isinstance(settings[name], dict):
                    raise TypeError
                if "without_decay" in described:
                    settings[name].exclude_from_weight_decay(var_names=[described["without_decay"]])
            except (TypeError, ValueError):
                del settings[name]
                warnings.warn(
                    f"The stored `{name}` ({described.get('class_name')}) cannot be rebuilt, so "
                    f"further training uses the default. Pass `{name}` or `custom_objects`.",
                    stacklevel=1,
                )
    return settings
