"""`average_weights`: a policy whose weights are a running mean of those that are trained."""

from typing import Any

from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.parameters import Parameters

# A network with more weights than this is averaged only at every few updates, to save the time.
_MOST_WEIGHTS_TO_AVERAGE_ALWAYS, _UPDATES_BETWEEN_AVERAGING = 100_000, 8


def move_average(average: Parameters, online: Parameters, number: Any, updates: int) -> None:
    """Over a tenth of the updates so far, until that is `updates`. Their noise then cancels."""
    span = tf.clip_by_value(tf.cast(number, tf.float32) / 10, 1.0, updates)
    if average.size <= _MOST_WEIGHTS_TO_AVERAGE_ALWAYS:
        average.soft_update(online, 1 / span)
        return
    apart = _UPDATES_BETWEEN_AVERAGING
    is_due, rate = tf.equal(number % apart, 0) | (span <= apart), tf.minimum(1.0, apart / span)
    tf.cond(is_due, lambda: average.soft_update(online, rate), lambda: None)
