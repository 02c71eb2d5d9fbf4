"""The graph of a block: a loop that runs one traced update after another, on every replica."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.devices import HOST
from keras_rl_parallel.learner.execution import Execution
from keras_rl_parallel.learner.feed import Share
from keras_rl_parallel.learner.gradient_step import Batch, Update
from keras_rl_parallel.learner.graph.data_parallel import (
    DataParallel,
    check_replicable,
    check_sums_are_reachable,
)
from keras_rl_parallel.learner.graph.inlining import Inliner
from keras_rl_parallel.learner.graph.mirrored import MirroredCopies
from keras_rl_parallel.learner.replica import Replica, traced_as
from keras_rl_parallel.networks.weights import flatten, unflatten


class Results(NamedTuple):
    """What a replica has gathered from a block's updates, for each step of its share."""

    outputs: dict[str, Any]  # [capacity, share], but "q" is [share], of the last update.
    metric_sums: Any  # [metrics, share]


class BlockOutput(NamedTuple):
    """Tensors, left for another thread to read while the next block runs."""

    results: list[Results]  # By replica.
    weights: Any


def trace_step(
    update: Update,
    run: Callable[[Batch], Mapping[str, Any]],
    share: Share,
    replicas: int,
    *,
    for_xla: bool,
) -> Any:
    """A concrete function of the replica, an update's index, the batches and the results so far.

    It returns the results after that update. `share` has the specs of a replica's part of a block.
    """

    def step(replica: Any, index: Any, batches: Batch, results: Results) -> Results:
        # XLA would compile a slice again for each index, and a GPU has no other gather for uint8.
        batch = tf.nest.map_structure(
            lambda x: tf.gather(x, index) if for_xla else x[index], batches
        )
        with traced_as(Replica(replica if replicas > 1 else 0, replicas)):
            values = run(batch)
        outputs = {
            name: tf.tensor_scatter_nd_update(rows, [[index]], [values[name]])
            if name in update.outputs
            else values[name]
            for name, rows in results.outputs.items()
        }
        return Results(outputs, results.metric_sums + [values[name] for name in update.metrics])

    number = tf.TensorSpec((), tf.int32)
    results = _results(update, share, tf.TensorSpec)
    # Only if it is traced for XLA does the gradient of a loop get shapes that XLA can work out.
    function = tf.function(step, autograph=False, jit_compile=for_xla)
    traced = function.get_concrete_function(number, number, share.batches, results)
    if replicas > 1:
        check_sums_are_reachable(traced.graph)
        own = len(traced.inputs) - len(traced.captured_inputs)
        check_replicable(traced.graph, [i < own for i in range(len(traced.inputs))])
    return traced


def _results(update: Update, share: Share, make: Callable[[tuple[int, ...]], Any]) -> Results:
    capacity, size = share.batches.weights.shape
    outputs = {"q": make((size,))} if "q" in update.metrics else {}
    outputs |= {name: make((capacity, size)) for name in update.outputs}
    return Results(outputs, make((len(update.metrics), size)))


@dataclasses.dataclass(frozen=True)
class BlockGraph:
    """Makes the function that takes each replica's share, already on its device."""

    update: Update
    specs: Share
    step: Any  # From `trace_step`.
    strategy: Any
    execution: Execution
    copies: MirroredCopies
    statistics: Sequence[Any]  # The variables that each block sets.
    weights: Sequence[Any]  # Those that it returns.

    def trace(self) -> Any:
        """The result is valid for as long as this object lives."""
        specs = [self.specs] * len(self.copies.devices)
        kept = [] if self.execution.is_fused else self._gathered
        return tf.function(
            lambda shares: self._run(shares, kept), autograph=False
        ).get_concrete_function(specs)

    def _run(self, shares: Sequence[Share], kept: list[Results]) -> BlockOutput:
        with self.copies.exchanging(self.step):
            if self.execution.is_fused:
                with tf.device(self.copies.devices[0]):
                    return tf.function(self.fused, jit_compile=True, autograph=False)(shares[0])
            return self._driven_by_host(shares, kept)

    def fused(self, share: Share) -> BlockOutput:
        """The whole block on one device, as one function for XLA."""
        count, group = tf.cast(share.count, tf.int32), self.execution.group_size(share.capacity)
        graph, captures, inliner = (
            self.step.graph,
            self.copies.captures(self.step, 0),
            self._inliner,
        )

        def inputs(index: Any, results: Results) -> list[Any]:
            return [*tf.nest.flatten((tf.constant(0), index, share.batches, results)), *captures]

        def one_update(index: Any, results: Results) -> tuple[Any, Results]:
            outputs = inliner.call(graph, inputs(index, results))
            return index + 1, tf.nest.pack_sequence_as(results, outputs)

        def one_group(first: Any, results: Results) -> tuple[Any, Results]:
            """Its length is fixed, so updates past the block's end run too, and are undone."""

            def member(place: Any, results: Results) -> tuple[Any, Results]:
                is_due, index = first + place < count, tf.minimum(first + place, count - 1)
                outputs = inliner.call_if(is_due, graph, inputs(index, results))
                pairs = zip(outputs, tf.nest.flatten(results), strict=True)
                kept = [tf.where(is_due, new, old) for new, old in pairs]
                return place + 1, tf.nest.pack_sequence_as(results, kept)

            return first + group, _loop(member, group, results)

        results = self._begin(share, 0)
        results = _loop(one_update if group == 1 else one_group, count, results)
        return BlockOutput([results], self._weights())

    def _driven_by_host(self, shares: Sequence[Share], kept: list[Results]) -> BlockOutput:
        """A loop of TensorFlow's, which starts each replica's work and the sums between."""
        parallel = DataParallel(self.strategy, self._inliner, self.execution.uses_xla)
        devices, numbers = self.copies.devices, []
        for replica, device in enumerate(devices):
            with tf.device(device):
                _assign(kept[replica], self._begin(shares[replica], replica))
                numbers.append(tf.constant(replica))

        def results_of(replica: int) -> Results:
            with tf.device(devices[replica]):
                return tf.nest.map_structure(lambda each: each.read_value(), kept[replica])

        def one_update(index: Any, _: Any) -> tuple[Any, Any]:
            inputs = [
                tf.nest.flatten((numbers[replica], index, share.batches, results_of(replica)))
                + self.copies.captures(self.step, replica)
                for replica, share in enumerate(shares)
            ]
            for replica, outputs in enumerate(parallel.call(self.step.graph, inputs)):
                with tf.device(devices[replica]):
                    _assign(kept[replica], outputs)
            return index + 1, ()

        with tf.device(HOST):
            _loop(one_update, tf.cast(shares[0].count, tf.int32), ())
        with tf.device(devices[0]):
            return BlockOutput([*map(results_of, range(len(devices)))], self._weights())

    @functools.cached_property
    def _gathered(self) -> list[Results]:
        """Variables for each replica's results. A loop's own state would pass through the host."""
        results = []
        for device in self.copies.devices:
            with tf.device(device):
                zeros = _results(self.update, self.specs, tf.zeros)
                results.append(tf.nest.map_structure(tf.Variable, zeros))
        return results

    @property
    def _inliner(self) -> Inliner:
        return Inliner(self.execution.avoids_host_waits, self.execution.keeps_costly_branches)

    def _begin(self, share: Share, replica: int) -> Results:
        if own := [self.copies.on_replica(each, replica) for each in self.statistics]:
            for variable, part in zip(own, unflatten(share.statistics, own), strict=True):
                variable.assign(tf.cast(part, variable.dtype))
        return _results(self.update, share, tf.zeros)

    def _weights(self) -> Any:
        return flatten([self.copies.on_replica(each, 0) for each in self.weights])


def _assign(variables: Results, values: Any) -> None:
    for variable, value in zip(*map(tf.nest.flatten, (variables, values)), strict=True):
        variable.assign(value, read_value=False)


def _loop(body: Callable[[Any, Any], tuple[Any, Any]], end: Any, state: Any) -> Any:
    return tf.while_loop(lambda i, _: i < end, body, (0, state), parallel_iterations=1)[1]
