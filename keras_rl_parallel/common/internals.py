"""The uses of private names of TensorFlow and Keras, so that an upgrade has one place to check."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import is_loaded, keras, load, tf

# Where an optimizer keeps the variables, and the pattern of names, that get no weight decay.
_EXCLUSIONS = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer or model itself, and all that are nested in it."""
    return list(layer._flatten_layers())


def graph_of(model: keras.Model) -> keras.Model | None:
    """The functional model that does its work, unless it is subclassed."""
    graph = getattr(model, "_functional", None) or model
    return graph if isinstance(graph, keras.Function) else None


def producer_of(tensor: Any) -> tuple[Any, Any]:
    """The layer or op that made a symbolic tensor, and the node of that call."""
    layer, index, _ = tensor._keras_history
    return layer, layer._inbound_nodes[index]


def has_branches(model: keras.Model) -> bool:
    return any(len(nodes) > 1 for nodes in getattr(model, "_nodes_by_depth", {}).values())


def rate_holder(optimizer: Any) -> Any:
    """The variable or the schedule that gives an optimizer's learning rate, or None."""
    return getattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None)


def optimizer_like(optimizer: Any, changes: dict[str, Any]) -> Any:
    """A new optimizer with this one's config and its exclusions from weight decay."""
    # The config is read without the rate, as a schedule of the user's own class may have none.
    rateless = object.__new__(type(optimizer))
    vars(rateless).update(vars(optimizer), _learning_rate=keras.Variable(0.0))
    clone = type(optimizer)(**rateless.get_config() | changes)
    vars(clone).update({name: it for name, it in vars(optimizer).items() if name in _EXCLUSIONS})
    return clone


def decay_pattern(optimizer: Any) -> Any:
    """The compiled pattern of the names that get no weight decay, or None."""
    return getattr(optimizer, _EXCLUSIONS[1], None)


def is_excluded_from_decay(optimizer: Any, variable: keras.Variable) -> bool:
    is_listed = optimizer._var_key(variable) in (getattr(optimizer, _EXCLUSIONS[0], None) or ())
    return is_listed or bool((names := decay_pattern(optimizer)) and names.search(variable.name))


def wrapped_metric(metric: Any) -> Callable[[Any, Any], Any]:
    """The function inside a `MeanMetricWrapper`."""
    return lambda targets, predictions: metric._fn(targets, predictions, **metric._fn_kwargs)


def variables_of(optimizer: Any) -> list[Any]:
    """Those that a built optimizer trains."""
    return list(optimizer._trainable_variables)


def in_order_of_metrics(model: keras.Model, logs: dict[str, Any]) -> Any:
    """As `train_on_batch` returns them: a list, or a single one by itself."""
    return model._flatten_metrics_in_order(logs)


@functools.cache
def train_on_batch_resets_metrics() -> bool:
    """Earlier versions of Keras return the mean of all batches so far."""
    return "reset_metrics" in keras.Model.train_on_batch.__code__.co_names


def shuffled_as_in_fit(count: int) -> Array:
    """The order in which `fit` takes so many rows. Later versions of Keras have a fixed one."""
    fixed = _fixed_order(count)
    return tf.random.shuffle(tf.range(count)).numpy() if fixed is None else fixed


@functools.lru_cache(maxsize=64)
def _fixed_order(count: int) -> Array | None:
    module = importlib.import_module("keras.src.trainers.data_adapters.array_data_adapter")
    adapter = module.ArrayDataAdapter(rows := tf.range(count, dtype=tf.int64), shuffle=True)
    if hasattr(adapter, "_tf_shuffle"):
        return adapter._tf_shuffle(rows).numpy()
    return rows.numpy() if count == 1 else None


def is_stateless() -> bool:
    """Whether a `keras.StatelessScope` is active."""
    return importlib.import_module("keras.src.backend.common.stateless_scope").in_stateless_scope()


def safe_mode() -> contextlib.AbstractContextManager[None]:
    """Keras's safe mode, which `enable_unsafe_deserialization` otherwise overrides for good."""
    load()
    return importlib.import_module("keras.src.saving.serialization_lib").SafeModeScope(True)


def cross_device_ops(strategy: Any) -> Any:
    return getattr(strategy.extended, "_cross_device_ops", None)


def current_graph() -> Any:
    """The one that is being traced. Its public name prints a warning on Windows."""
    return importlib.import_module("tensorflow.python.framework.ops").get_default_graph()


def branches_of(op: Any) -> Sequence[Any]:
    """The graphs of an `If` op: for a true condition, and for a false one."""
    return importlib.import_module("tensorflow.python.ops.cond_v2").get_func_graphs(op)


def written_resources(op: Any) -> list[Any]:
    """Those of its inputs that are handles, and that it may write through."""
    module = importlib.import_module("tensorflow.python.framework.auto_control_deps_utils")
    return list(module.get_read_write_resource_inputs(op)[1])


def variable_dtype(handle: Any) -> Any:
    """None for another kind of resource, such as a lookup table."""
    found = tf.__internal__.ops.get_resource_handle_data(handle).shape_and_type
    return tf.as_dtype(found[0].dtype) if len(found) == 1 else None


def share_functions(source: Any, destination: Any) -> None:
    """Let one graph's ops call the functions that another's do."""
    for function in list(source._functions.values()):
        destination._add_function_recursive(function)


def is_in_scope() -> bool:
    """Whether a strategy's scope is active."""
    return is_loaded() and tf.distribute.has_strategy()


@contextlib.contextmanager
def outside_any_scope() -> Iterator[None]:
    """Leave the scope of the user's strategy, in which ours cannot be entered."""
    if not is_in_scope():
        yield
        return
    graph = current_graph()
    stacks = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = stacks


def direct_call(concrete: Any, executor: str) -> Callable[[Sequence[Array]], list[Any]]:
    """Runs a traced function on arrays. For a small one, the public way takes twice as long."""
    context = importlib.import_module("tensorflow.python.eager.context").context()
    execute = importlib.import_module("tensorflow.python.eager.execute").execute
    tensor = importlib.import_module("tensorflow.python.framework.ops").EagerTensor
    name, captures, count = concrete.name, concrete.captured_inputs, len(concrete.outputs)
    config = context.function_call_options.config_proto_serialized
    options = "executor_type", executor, "config_proto", config
    return lambda arrays: execute(
        name, count, [*[tensor(array, None, None) for array in arrays], *captures], options, context
    )


def take_captures(concrete: Any) -> list[Any]:
    """The variables that a traced function uses. It then no longer keeps them alive."""
    captures = concrete.captured_inputs
    concrete.graph.function_captures.clear()
    return captures


def with_constant_captures(concrete: Any) -> Any:
    freezer = importlib.import_module("tensorflow.python.framework.convert_to_constants")
    return freezer.convert_variables_to_constants_v2(concrete, lower_control_flow=False)


def python_function_registry() -> Any:
    """Where a graph finds the functions given to `tf.numpy_function` and `tf.py_function`."""
    return importlib.import_module("tensorflow.python.ops.script_ops")._py_funcs


def registered_function(token: str) -> Any:
    """One of those, without the closure in which TensorFlow keeps its own state."""
    function = python_function_registry()._funcs[token]
    if hasattr(function, "_func"):
        function = type(function)(function._func.__wrapped__, function._out_dtypes, False)
    return getattr(function, "__wrapped__", function)
