"""Chooses between the native learner and TensorFlow's."""

from __future__ import annotations

from keras_rl_parallel.learner.devices import uses_gpu
from keras_rl_parallel.learner.keras_learner import KerasLearner, Task
from keras_rl_parallel.learner.native.tensors import UnsupportedError
from keras_rl_parallel.learner.tensorflow_learner import TensorFlowLearner


def new_learner(
    task: Task, wanted: str, mixed_precision: bool | str, *, has_users_strategy: bool
) -> KerasLearner:
    """`wanted` is the `learner` setting."""
    if wanted == "tensorflow":
        return TensorFlowLearner(task, mixed_precision, 'learner="tensorflow" is set')
    is_one_cpu = task.strategy.num_replicas_in_sync == 1 and not uses_gpu(task.strategy)
    if has_users_strategy and not (is_one_cpu and wanted == "native"):
        reason = "a `strategy` is given"
    elif not is_one_cpu:
        reason = "there is a GPU" if uses_gpu(task.strategy) else "there are several devices"
    elif mixed_precision:
        reason = "`mixed_precision` is set"
    else:
        try:
            # Imported here, as LLVM takes time and memory that actors and GPU runs can be spared.
            from keras_rl_parallel.learner.native_learner import NativeLearner

            return NativeLearner(task)
        except UnsupportedError as error:
            reason = f"the update has {error}"
        except OSError as error:
            reason = f"this system does not run llvmlite ({error})"
    if wanted == "native":
        raise ValueError(
            f"The native learner cannot run this agent, as {reason}. Leave out "
            '`learner="native"` to train in TensorFlow.'
        )
    return TensorFlowLearner(task, mixed_precision, reason)
