"""Weights alone, layer by layer, in every form that Keras has written them."""

from __future__ import annotations

import collections
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.errors import RunError, newer_format
from keras_rl_parallel.common.internals import has_branches, safe_mode
from keras_rl_parallel.io import model_file
from keras_rl_parallel.io.files import built_locally, local_copy
from keras_rl_parallel.networks.weights import current_value

FORMAT_VERSION = 1
_VERSION_ATTRIBUTE = "keras_rl_parallel_weights_version"
_TOP_LEVEL = "top_level_model_weights"
_CHECKPOINT_KEY = re.compile(r"((?:layer_with_weights-\d+/)+)([\w/]+)/\.ATTRIBUTES/VARIABLE_VALUE")
# A checkpoint has only the names of a layer's weights. Layers hold them in this order.
_WEIGHT_ORDER = (
    *("embeddings", "alpha", "kernel", "depthwise_kernel", "pointwise_kernel", "recurrent_kernel"),
    *("bias", "gamma", "beta", "moving_mean", "moving_variance", "mean", "variance", "count"),
)


class WeightsMismatch(RunError, ValueError):
    """Also a ValueError, which is what programs written for Keras catch."""


class StoredLayer(NamedTuple):
    name: str
    arrays: list[Array]


def write_weights_file(model: keras.Model, path: Path) -> None:
    """In the HDF5 layout of Keras 1 and 2, unless the name asks for Keras 3's."""
    import h5py

    with built_locally(path) as temporary:
        if path.name.endswith(".weights.h5"):
            model.save_weights(temporary)
            return
        with h5py.File(temporary, "w") as file:
            layers = _weighted_layers(model)
            file.attrs[_VERSION_ATTRIBUTE] = FORMAT_VERSION
            file.attrs["layer_names"] = [layer.name for layer in layers if layer.name != _TOP_LEVEL]
            for layer in layers:
                group = file.create_group(layer.name)
                names = [f"{number}_{w.name}" for number, w in enumerate(_ordered(layer))]
                group.attrs["weight_names"] = names
                for name, weight in zip(names, _ordered(layer), strict=True):
                    group[name] = current_value(weight)


def read_weights_for(model: keras.Model, path: Path) -> list[tuple[keras.Variable, Array]]:
    """Each of the model's weights with its value in the file. The model is left as it is."""
    if not path.is_file():
        prefix = re.sub(r"\.(index|data-\d+-of-\d+)$", "", str(path))
        if not Path(f"{prefix}.index").is_file():
            raise MissingFile(f"There are no weights at {path}.")
        return _matched(model, _read_checkpoint(prefix), path)
    if re.search(r"\.(index|data-\d+-of-\d+)$", path.name):
        return _matched(model, _read_checkpoint(str(path.with_suffix(""))), path)
    if (flat := _own_flat_weights(model, path)) is not None:
        return flat
    layers = None if path.suffix == ".keras" else _read_hdf5(path)
    return _through_keras(model, path) if layers is None else _matched(model, layers, path)


def _own_flat_weights(model: keras.Model, path: Path) -> list[tuple[keras.Variable, Array]] | None:
    """From a model file of ours, whose layers may not be the user's: it wraps or lacks them."""
    try:
        metadata = model_file.read_metadata(path)
    except RunError:
        return None
    if not metadata or "critic" in metadata or "parts" in metadata:
        return None
    normalizes = metadata["settings"].get("normalize_observations")
    if normalizes is True or (normalizes and not metadata.get("has_own_networks")):
        return None  # Statistics come first.
    if (flat := model_file.read_flat_weights(path)) is None:
        return None
    stored = [tuple(shape) for shape in next(iter(metadata["weight_shapes"].values()))]
    for weight, shape in itertools.zip_longest(model.weights, stored):
        if weight is None or tuple(weight.shape) != shape:
            ours = "no more" if weight is None else f"'{weight.path}' of shape {weight.shape}"
            raise WeightsMismatch(
                f"Where the model has {ours}, {path} has {shape or 'no more'}. Build the model as "
                "it was saved."
            )
    parts = np.split(flat, np.cumsum([math.prod(shape) for shape in stored]))
    return [(w, part.reshape(w.shape)) for w, part in zip(model.weights, parts, strict=False)]


class MissingFile(RunError, FileNotFoundError):
    """Also an OSError, which programs catch so as to start afresh."""


class _TopLevel(NamedTuple):
    """Weights that a model holds itself, outside its layers."""

    weights: list[keras.Variable]
    name: str = _TOP_LEVEL


def _weighted_layers(model: keras.Model) -> list[Any]:
    in_layers = {id(weight) for layer in model.layers for weight in layer.weights}
    own = _TopLevel([weight for weight in model.weights if id(weight) not in in_layers])
    return [layer for layer in [*model.layers, own] if layer.weights]


def _ordered(layer: keras.Layer) -> list[keras.Variable]:
    """As these files have them: in a nested model, moving statistics come after all others."""
    is_nested = isinstance(layer, keras.Model)
    return [*layer.trainable_weights, *layer.non_trainable_weights] if is_nested else layer.weights


def _read_hdf5(path: Path) -> list[StoredLayer] | None:
    """None for Keras 3's own layout."""
    import h5py

    def listed(group: Any, attribute: str) -> list[str]:
        # A long list is split over numbered attributes.
        numbered = (f"{attribute}{number}" for number in itertools.count())
        parts = [attribute] if attribute in group.attrs else []
        parts = parts or [*itertools.takewhile(group.attrs.__contains__, numbered)]
        names = [name for part in parts for name in group.attrs[part]]
        return [name.decode() if isinstance(name, bytes) else str(name) for name in names]

    def own_data(dataset: Any) -> Array:
        if dataset.file != file or dataset.external or dataset.is_virtual:
            raise ValueError("it refers to other files")
        return np.asarray(dataset, np.float32)

    try:
        with local_copy(path) as copy, h5py.File(copy, "r") as file:
            if file.attrs.get(_VERSION_ATTRIBUTE, 0) > FORMAT_VERSION:
                raise newer_format(path)
            root = file.get("model_weights", file)
            names = listed(root, "layer_names")
            if not names and "vars" in file:
                return None
            layers = [
                StoredLayer(n, [own_data(root[n][w]) for w in listed(root[n], "weight_names")])
                for n in [*names, *root.keys() & {_TOP_LEVEL}]
            ]
            if not any(layer.arrays for layer in layers):
                raise ValueError("it lists no layers")
    except (OSError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise _unreadable(path, error) from None
    return [layer for layer in layers if layer.arrays]


def _read_checkpoint(prefix: str) -> list[StoredLayer]:
    found = collections.defaultdict(list)
    try:
        reader = tf.train.load_checkpoint(prefix)
        for key in reader.get_variable_to_shape_map():
            if match := _CHECKPOINT_KEY.fullmatch(key):
                outer, *inner = map(int, re.findall(r"\d+", match[1]))
                name = match[2].rpartition("/")[2]
                place = _WEIGHT_ORDER.index(name) if name in _WEIGHT_ORDER else -1
                order = (name.startswith("moving"), inner, place)
                found[outer].append((order, reader.get_tensor(key)))
        if not found:
            raise ValueError("it lists no layers")
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        raise _unreadable(prefix, error) from None
    return [
        StoredLayer(f"number {n + 1}", [array for _, array in sorted(found[n], key=lambda w: w[0])])
        for n in sorted(found)
    ]


def _through_keras(model: keras.Model, path: Path) -> list[tuple[keras.Variable, Array]]:
    own = model.get_weights()
    try:
        with safe_mode(), local_copy(path) as copy:
            type(model).load_weights(model, copy)  # A drop-in class's would come back here.
        return list(zip(model.weights, model.get_weights(), strict=True))
    except Exception as error:
        if "could not be loaded" in str(error):
            raise WeightsMismatch(f"{path} does not fit the model. {error}") from None
        raise _unreadable(path, error) from None
    finally:
        model.set_weights(own)


def _matched(
    model: keras.Model, stored: list[StoredLayer], path: Path
) -> list[tuple[keras.Variable, Array]]:
    layers = _weighted_layers(model)
    wanted = [[tuple(weight.shape) for weight in _ordered(layer)] for layer in layers]
    stored = [StoredLayer(layer.name, [*_without_cudnn(layer.arrays)]) for layer in stored]
    if has_branches(model):
        stored = [*_in_order_of(wanted, stored)]
    for layer, shapes, theirs in zip(layers, wanted, stored, strict=False):
        if shapes != _shapes(theirs):
            raise WeightsMismatch(
                f"Layer '{layer.name}' has weights of shapes {shapes}, but its counterpart in "
                f"{path} ({theirs.name}) has {_shapes(theirs)}. Build the model as it was saved."
            )
    if len(stored) != len(layers):
        both = min(len(stored), len(layers))
        extra = (
            f"Layer '{layers[both].name}', of shapes {wanted[both]}, is not in the file"
            if len(layers) > both
            else f"Its layer {stored[both].name}, of shapes {_shapes(stored[both])}, is extra"
        )
        raise WeightsMismatch(
            f"The model has {len(layers)} layers with weights, but {path} has {len(stored)}. "
            f"{extra}. Build the model as it was saved."
        )
    arrays = [array for layer in stored for array in layer.arrays]
    return list(zip([w for layer in layers for w in _ordered(layer)], arrays, strict=True))


def _without_cudnn(arrays: list[Array]) -> Iterator[Array]:
    """Those of a CuDNNLSTM or CuDNNGRU, known by its two biases, as an LSTM or a GRU has them."""
    while arrays:
        shapes = [array.shape for array in arrays[:3]]
        units, width = shapes[1] if [*map(len, shapes)] == [2, 2, 1] else (0, 0)
        if not units or width not in (3 * units, 4 * units) or shapes[2] != (2 * width,):
            yield arrays[0]
            arrays = arrays[1:]
            continue
        (kernel, recurrent, bias), arrays, gates = arrays[:3], arrays[3:], width // units
        # cuDNN reads each gate's block as [units, inputs].
        for matrix in (kernel, recurrent):
            yield np.hstack([block.reshape(units, -1).T for block in np.hsplit(matrix, gates)])
        yield bias.reshape(2, -1).sum(axis=0) if gates == 4 else bias.reshape(2, -1)


def _shapes(layer: StoredLayer) -> list[tuple[int, ...]]:
    return [array.shape for array in layer.arrays]


def _in_order_of(wanted: list[Any], stored: list[StoredLayer]) -> Iterator[StoredLayer]:
    """Versions of Keras list the layers of parallel branches in different orders."""
    if sorted(wanted) != sorted(map(_shapes, stored)):
        yield from stored
        return
    left = list(stored)
    for shapes in wanted:
        yield left.pop([*map(_shapes, left)].index(shapes))


def _unreadable(path: object, error: Exception) -> RunError:
    reason = str(error).strip().partition("\n")[0][:200]
    return RunError(
        f"{path} is cut off, or is not a file of Keras weights ({reason}). Copy it again, or pass "
        "the file that `save` or `save_weights` wrote."
    )
