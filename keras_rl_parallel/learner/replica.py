"""What an update may know of the replicas while it is traced: which it is, and how to sum."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_rl_parallel.common.backend import tf

# The op that stands for an all-reduce in a traced update. It never runs.
SUM_OP = "CrossReplicaSum"


class Replica(NamedTuple):
    """One of the devices that share each batch."""

    number: Any = 0  # From 0. Every replica runs the same graph, so it may be a tensor.
    total: int = 1

    def all_reduce(self, value: Any) -> Any:
        """The sum of a float tensor over all replicas."""
        if self.total == 1:
            return value
        everyone = [list(range(self.total))]
        return tf.raw_ops.CrossReplicaSum(input=value, group_assignment=everyone)

    def for_layers(self) -> contextlib.AbstractContextManager[object]:
        """The replica context through which a layer, such as a batch normalization, sums."""
        if self.total == 1:
            return contextlib.nullcontext()

        def all_reduce(_: Any, operation: Any, value: Any, options: Any = None) -> Any:
            is_mean = str(getattr(operation, "value", operation)).upper() == "MEAN"
            divisor = self.total if is_mean else 1
            return tf.nest.map_structure(lambda x: self.all_reduce(x) / divisor, value)

        members = {"all_reduce": all_reduce, "num_replicas_in_sync": self.total}
        kind = type("TracedReplica", (tf.distribute.ReplicaContext,), members)
        return kind(tf.distribute.get_strategy(), tf.cast(self.number, tf.int32))


_current: contextvars.ContextVar[Replica | None] = contextvars.ContextVar("replica", default=None)


def current_replica() -> Replica:
    return _current.get() or Replica()


@contextlib.contextmanager
def traced_as(replica: Replica) -> Iterator[None]:
    token = _current.set(replica)
    try:
        yield
    finally:
        _current.reset(token)
