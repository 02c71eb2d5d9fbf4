"""Refuses a callback with a hook that would never be called."""

import re
from typing import Any

from keras_rl_parallel.callbacks.from_keras import is_keras_callback, keras_classes
from keras_rl_parallel.envs.object_graph import names_in

# A Keras callback may also serve `predict`, which no run calls.
_HOOK = re.compile(r"_?on_(?!predict|progress$)")
_OURS = ("on_train_begin", "on_episode_end", "on_evaluation_end", "on_train_end")
_OF_KERAS = (
    *("on_train_begin", "on_epoch_begin", "on_epoch_end"),
    *("on_test_begin", "on_test_end", "on_train_end"),
)


def refuse_unknown_hooks(callback: Any) -> None:
    """A method that the callback itself calls is no hook, whatever its name."""
    real = _OF_KERAS if is_keras_callback(callback) else _OURS
    classes = [
        base
        for base in type(callback).__mro__
        if not base.__module__.startswith(("keras.", "keras_rl_parallel."))
    ]
    members = {name: value for each in [*classes, callback] for name, value in vars(each).items()}
    codes = {name: getattr(value, "__code__", None) for name, value in members.items()}
    # Calling the method of the same name, by `super()`, is no use of it.
    used = {
        other
        for name, code in codes.items()
        for other in (names_in(code) if code else ())
        if other != name
    }
    unknown = [
        name
        for name, value in members.items()
        if _HOOK.match(name) and callable(value) and name not in (*real, *used)
    ]
    if "LambdaCallback" in keras_classes(callback):  # It keeps its functions as `_on_epoch_end`.
        unknown = [name.lstrip("_") for name in unknown if name.lstrip("_") not in real]
    if "ModelCheckpoint" in keras_classes(callback) and callback.save_freq != "epoch":
        unknown.append("save_freq")
    if unknown:
        raise ValueError(
            f"{type(callback).__name__} has `{unknown[0]}`, which would never be called: steps are "
            "taken in other processes, and updates run in compiled blocks. The hooks are "
            f"{', '.join(real)}." + " An epoch is an episode." * (real is _OF_KERAS)
        )
