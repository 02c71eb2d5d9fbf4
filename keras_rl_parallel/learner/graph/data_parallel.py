"""Runs a traced graph on every replica, with an all-reduce wherever it sums over them.

XLA cannot compile across devices, so each stretch of ops between two sums is compiled by itself.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.graph.inlining import (
    BRANCH_OPS,
    Inliner,
    Values,
    bound_to,
    nested_ops,
    value_of,
    working_ops,
)
from keras_rl_parallel.learner.replica import SUM_OP

ByReplica = Sequence[Sequence[Any]]


class NotReplicableError(ValueError):
    """The replicas would not keep the same weights."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"This update cannot be shared over several devices, as it {cause}. Train it on one, "
            "with `devices=[0]`."
        )


@dataclasses.dataclass(frozen=True)
class DataParallel:
    strategy: Any
    inliner: Inliner
    compiles: bool

    def call(self, graph: Any, inputs: ByReplica) -> list[list[Any]]:
        """Takes and returns a list of tensors for each replica."""
        replicas = [bound_to(graph, own) for own in inputs]
        for is_joint, group in itertools.groupby(working_ops(graph), _has_sum):
            if is_joint:
                for op in group:
                    (self._sum if op.type == SUM_OP else self._branch)(op, replicas)
                continue
            ops = list(group)
            for device, values in zip(self._devices, replicas, strict=True):
                with tf.device(device):
                    self._run(ops, values)
        return [[value_of(output, values) for output in graph.outputs] for values in replicas]

    @property
    def _devices(self) -> Sequence[str]:
        return self.strategy.extended.worker_devices

    def _run(self, ops: list[Any], values: Values) -> None:
        if not self.compiles:
            self.inliner.copy(ops, values)
            return
        graph, inside = ops[0].graph, set(ops)
        later = [t for op in graph.get_operations() if op not in inside for t in op.inputs]
        wanted = {t.name for t in [*later, *graph.outputs] if t.op in inside}

        def stretch() -> Values:
            self.inliner.copy(ops, own := dict(values))
            return {name: own[name] for name in wanted}

        values |= tf.function(stretch, jit_compile=True, autograph=False)()

    def _sum(self, op: Any, replicas: list[Values]) -> None:
        def part(context: Any) -> Any:
            number = context.replica_id_in_sync_group
            with tf.device(self._devices[number]):  # The sum goes to each part's device.
                return tf.identity(value_of(op.inputs[0], replicas[number]))

        parts = self.strategy.experimental_distribute_values_from_function(part)
        with self.strategy.scope():
            (total,) = self.strategy.extended.batch_reduce_to("SUM", [(parts, parts)])
        sums = self.strategy.experimental_local_results(total)
        for values, own in zip(replicas, sums, strict=True):
            values[op.outputs[0].name] = own

    def _branch(self, op: Any, replicas: list[Values]) -> None:
        def side(graph: Any) -> list[list[Any]]:
            return self.call(graph, [[value_of(t, own) for t in op.inputs[1:]] for own in replicas])

        sides = [functools.partial(side, graph) for graph in internals.branches_of(op)]
        outputs = tf.cond(value_of(op.inputs[0], replicas[0]), *sides)
        for values, own in zip(replicas, outputs, strict=True):
            values.update(zip((t.name for t in op.outputs), own, strict=True))


def check_replicable(graph: Any, differs: Sequence[bool]) -> list[bool]:
    """Follow what differs by replica, from the graph's inputs to its outputs."""
    own = {tensor.name for tensor, flag in zip(graph.inputs, differs, strict=True) if flag}
    for op in working_ops(graph):
        flags = [tensor.name in own for tensor in op.inputs]
        if op.type == SUM_OP:
            continue
        if op.type in BRANCH_OPS and not flags[0]:
            sides = [check_replicable(side, flags[1:]) for side in internals.branches_of(op)]
            own |= {t.name for t, *found in zip(op.outputs, *sides, strict=True) if any(found)}
        elif any(flags) or _draws_at_random(op):
            if _has_sum(op) or any(map(internals.variable_dtype, internals.written_resources(op))):
                raise NotReplicableError(
                    f"changes a variable by one device's share of the batch, in {op.name}"
                )
            own |= {tensor.name for tensor in op.outputs}
    return [tensor.name in own for tensor in graph.outputs]


def check_sums_are_reachable(graph: Any) -> None:
    """A sum can be taken out of a branch, but not out of a loop or a function."""
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    reachable = [inner for op in working_ops(graph) for inner in nested_ops(op)]
    if sum(node.op == SUM_OP for node in nodes) > sum(op.type == SUM_OP for op in reachable):
        raise NotReplicableError("sums over them inside a loop or a `tf.function`")


def _has_sum(op: Any) -> bool:
    return any(inner.type == SUM_OP for inner in nested_ops(op))


def _draws_at_random(op: Any) -> bool:
    return op.op_def.is_stateful and all(tensor.dtype != tf.resource for tensor in op.inputs)
