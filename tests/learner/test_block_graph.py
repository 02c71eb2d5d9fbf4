"""What a block would do on GPUs, read from its graph and run on logical CPUs."""

import collections
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import block_graph, learner_of, run_block, spaces_of
from keras import layers
from tensorflow.python.framework import kernels
from tensorflow.python.ops import cond_v2, while_v2

import keras_rl_parallel as krp
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.graph.data_parallel import NotReplicableError
from keras_rl_parallel.learner.tensorflow_learner import TensorFlowLearner

CHOICES = DiscreteActions((6,), (0,))
FRAMES = Spaces(ArraySpec((4, 84, 84), "uint8", is_pixels=True), CHOICES)
SMALL_FRAMES = Spaces(ArraySpec((10, 10, 2), "uint8", is_pixels=True), CHOICES)
VECTOR = spaces_of((4,))
ARM = Spaces(ArraySpec((3,), "float32"), BoxActions((-1,), (1,), (1,)))
SMALL = {"hidden": (16, 16), "batch_size": 8, "seed": 0}


@pytest.fixture
def traced_only(monkeypatch):
    """Spares a learner the compiling."""
    monkeypatch.setattr(TensorFlowLearner, "_try_update", lambda self: None)


def bodies_of(op):
    if op.type in ("While", "StatelessWhile"):
        return [while_v2._get_graph(op, "body", "_body_graph")]
    return cond_v2.get_func_graphs(op) if op.type in ("If", "StatelessIf") else []


def ops_outside_xla(graph, device=""):
    """Each with its device. A compiled function counts as one op."""
    for op in graph.get_operations():
        yield op, op.device or device
        for body in bodies_of(op):
            yield from ops_outside_xla(body, op.device or device)


def ops_of_an_update(learner):
    (loop,) = [op for op in block_graph(learner).trace().graph.get_operations() if bodies_of(op)]
    return [op for op, _ in ops_outside_xla(bodies_of(loop)[0]) if op.type != "Placeholder"]


def number_of(device):
    return tf.DeviceSpec.from_string(device).device_index


def bytes_between_devices(ops):
    """A loop's own inputs have no device: they stay where they came from."""
    copies = {
        (tensor.ref(), number_of(op.device))
        for op in ops
        for tensor in op.inputs
        if op.device and tensor.device and number_of(op.device) != number_of(tensor.device)
    }
    return sum(math.prod(ref.deref().shape) * ref.deref().dtype.size for ref, _ in copies)


@pytest.mark.parametrize("count", [2, 4])
def test_the_image_networks_gradients_go_out_and_back_once(count, pretend_gpus, traced_only):
    pretend_gpus(count)
    agent = krp.D3QN(FRAMES, devices="all")
    ops = ops_of_an_update(learner_of(agent))
    gradient = 4 * sum(math.prod(weight.shape) for weight in agent.model.trainable_weights)
    assert bytes_between_devices(ops) == pytest.approx(2 * (count - 1) * gradient, abs=5000)
    assert round(bytes_between_devices(ops) / 1e6, 1) <= 81 / 2  # Two all-reduces would be 81 MB.
    assert [op.type for op in ops].count("AddN") == 1


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize(
    ("agent", "settings", "steps", "most"),
    [(krp.D3QN, {}, 1, 660 // 4), (krp.TD3, {"mixed_precision": "float16"}, 2, 4474 // 4)],
)
def test_all_but_the_sums_is_compiled(
    agent, settings, steps, most, count, pretend_gpus, traced_only
):
    pretend_gpus(count)
    ops = ops_of_an_update(
        learner_of(agent(VECTOR if steps == 1 else ARM, devices="all", **settings))
    )
    kinds = collections.Counter(op.type for op in ops)
    assert len(ops) <= most * count / 4 and kinds["AddN"] == steps
    calls = [op for op in ops if "PartitionedCall" in op.type]
    assert calls and all(op.get_attr("_XlaMustCompile") for op in calls)
    assert not {"MatMul", "GatherV2"} & kinds.keys()
    assert kinds["AssignVariableOp"] <= 4 * count  # Only each replica's results.


def has_kernel(op, kinds):
    def fits(constraint):
        given = op.node_def.attr[constraint.name]
        return set(given.list.type or [given.type]) - {0} <= {*constraint.allowed_values.list.type}

    found = kernels.get_registered_kernels_for_op(op.type).kernel
    return any(k.device_type in kinds and all(map(fits, k.constraint)) for k in found)


def without_xla(monkeypatch):
    def fail_if_compiled(self):
        if self.execution.uses_xla:
            raise tf.errors.InternalError(None, None, "libdevice not found at ./libdevice.10.bc")

    monkeypatch.setattr(TensorFlowLearner, "_try_update", fail_if_compiled)


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build has no GPU kernels")
@pytest.mark.parametrize(("count", "compiles"), [(1, True), (2, True), (1, False), (2, False)])
@pytest.mark.parametrize(("agent", "spaces"), [(krp.D3QN, SMALL_FRAMES), (krp.SAC, ARM)])
def test_every_op_on_a_gpu_has_a_kernel_there(
    agent, spaces, count, compiles, pretend_gpus, traced_only, monkeypatch
):
    pretend_gpus(count)
    if not compiles:
        without_xla(monkeypatch)
    learner = learner_of(agent(spaces, devices="all", **SMALL))
    placed = ops_outside_xla(block_graph(learner).trace().graph)
    on_gpus = [op for op, device in placed if device and number_of(device) > 0]
    lacking = {op.type for op in on_gpus if not has_kernel(op, ("GPU", "DEFAULT"))}
    assert on_gpus and not lacking
    assert learner.execution.uses_xla == compiles
    # These would be left in the host's memory.
    assert tf.int32 not in {spec.dtype for spec in tf.nest.flatten(block_graph(learner).specs)}


def recurrent():
    return keras.Sequential([layers.LSTM(4), layers.Dense(2)])


def with_batch_norm():
    steps = [layers.Dense(4), layers.BatchNormalization(), layers.Dense(2)]
    return keras.Sequential([layers.GRU(4), *steps])


def accumulating():
    return {"optimizer": keras.optimizers.SGD(0.01, gradient_accumulation_steps=3)}


UPDATES = {
    "d3qn": lambda: (krp.D3QN, VECTOR, {"target_update_interval": 3}),
    "td3": lambda: (krp.TD3, ARM, {}),
    "accumulating": lambda: (krp.D3QN, VECTOR, accumulating()),
    "lstm": lambda: (krp.D3QN, spaces_of((3, 2)), {"model": recurrent}),
    "batch norm": lambda: (krp.D3QN, spaces_of((3, 2)), {"model": with_batch_norm}),
}


def learner_on(name, **where):
    agent, spaces, settings = UPDATES[name]()
    plain = {"optimizer": keras.optimizers.SGD(0.01)}
    return learner_of(agent(spaces, **SMALL | plain | settings | where))


def assert_same_updates(ours, reference):
    sample, first = reference.made_up_sample(11), reference.weights()
    for batches in (slice(0, 11), slice(2, 3)):
        results = [run_block(each, sample.part(batches)) for each in (ours, reference)]
        assert np.abs(results[1].weights - first).max() > 1e-3
        np.testing.assert_allclose(*(each.weights for each in results), atol=1e-5)
        assert results[0].metric_sums == pytest.approx(results[1].metric_sums, abs=1e-4)
        for name, rows in results[1].outputs.items():
            np.testing.assert_allclose(results[0].outputs[name], rows, atol=1e-4)


@pytest.mark.parametrize("name", ["d3qn", "td3", "accumulating", "lstm"])
def test_one_gpu_waits_for_the_host_only_between_groups_and_learns_the_same(name, pretend_gpus):
    pretend_gpus(1)
    learner = learner_on(name, devices=[0])
    block = block_graph(learner)
    share = tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), block.specs)
    with tf.device("CPU:1"):
        compiled = tf.function(block.fused, jit_compile=True, autograph=False)
        hlo = compiled.experimental_get_compiler_ir(share)("optimized_hlo")
    loops = [line for line in hlo.splitlines() if " while(" in line]
    assert sum("known_trip_count" not in line for line in loops) == 1
    assert any('"known_trip_count":{"n":"8"}' in line for line in loops)
    assert " conditional(" not in hlo
    assert_same_updates(learner, learner_on(name, devices="cpu"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    [("d3qn", 4), ("td3", 2), ("accumulating", 2), ("lstm", 2), ("batch norm", 2)],
)
def test_several_gpus_learn_the_same_and_stay_equal(name, count, pretend_gpus):
    pretend_gpus(count)
    learner = learner_on(name, devices="all")
    assert learner.execution.uses_xla and not learner.notices
    assert_same_updates(learner, learner_on(name, devices="cpu"))
    for variable in learner._held:
        first, *others = learner._copies.copy_of(variable).values
        assert len(others) == count - 1 and all((first == each).numpy().all() for each in others)


@pytest.mark.parametrize("count", [1, 2])
def test_a_gpu_that_cannot_compile_learns_the_same_and_says_why(count, pretend_gpus, monkeypatch):
    pretend_gpus(count)
    without_xla(monkeypatch)
    learner = learner_on("td3", devices="all")
    assert "libdevice not found" in learner.notices[0] and "slower graph" in learner.notices[0]
    assert "_XlaMustCompile" not in str(block_graph(learner).trace().graph.as_graph_def())
    assert_same_updates(learner, learner_on("td3", devices="cpu"))


def test_an_update_that_would_let_replicas_drift_apart_is_refused(pretend_gpus, monkeypatch):
    pretend_gpus(2)
    seen, usual = keras.Variable(0.0), krp.algorithms.d3qn.D3QNUpdate.__call__

    def counting(self, batch, number):
        seen.assign_add(tf.reduce_sum(batch.transitions.reward))
        return usual(self, batch, number)

    monkeypatch.setattr(krp.algorithms.d3qn.D3QNUpdate, "__call__", counting)
    with pytest.raises(NotReplicableError, match=r"one device's share.*devices=\[0\]"):
        learner_on("d3qn", devices="all")
    learner = learner_on("d3qn", devices=[1])
    assert learner.measure(0.01) > 0 and seen.numpy() == 0
    run_block(learner, sample := learner.made_up_sample(3))
    assert seen.numpy() == pytest.approx(sample.transitions.reward.sum())


@pytest.mark.parametrize("count", [1, 2])
def test_float16_overflow_moves_nothing_and_its_scale_is_kept(count, pretend_gpus):
    pretend_gpus(count)
    settings = {"mixed_precision": "float16", "average_weights": False, "devices": "all"}
    learner = learner_of(krp.D3QN(VECTOR, **SMALL | settings))
    run_block(learner, sample := learner.made_up_sample(4))
    before = learner.get_state()
    assert before["optimizer_1"].any()  # Adam has momentum.
    sample.transitions.reward[:, -1] = 1e9  # Only the last replica overflows.
    run_block(learner, sample.part(slice(2)))
    after = learner.get_state()
    assert after["loss_scales"] == before.pop("loss_scales") / 4
    assert all(np.array_equal(before[name], after[name]) for name in before)
    resumed = learner_of(krp.D3QN(VECTOR, **SMALL | settings))
    resumed.set_state(after, 6)
    assert resumed.get_state()["loss_scales"] == after["loss_scales"] < 2**14
