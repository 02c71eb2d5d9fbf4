"""Reads .h5 models of any Keras version. A known Lambda is rebuilt; its code is never run."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.networks.defaults import dueling_sum

Layer = dict[str, Any]


def read_h5_model(path: Path, load: Callable[[Path], keras.Model]) -> keras.Model:
    """`load` is Keras's safe loader. It gets a copy, in which what it would refuse is mended."""
    import h5py

    with h5py.File(path, "r") as file:
        stored = json.loads(file.attrs["model_config"])
    config = stored["config"]
    # Keras 2 allowed spaces, which fail once the model is compiled into a graph.
    name = config.get("name") if isinstance(config, dict) else None
    legal = name and re.sub(r"^(?=[^A-Za-z0-9.])|[^\w.-]", "x_", name.replace(" ", "_"), flags=re.A)
    dueling = _dueling_parts(config["layers"]) if name and "layers" in config else None
    if legal == name and not dueling and path.suffix == ".h5":
        return load(path)
    if name:
        config["name"] = legal
    for layer in dueling[2:] if dueling else ():
        layer["class_name"], layer["config"] = "Identity", {"name": layer["config"]["name"]}
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copyfile(path, Path(folder, "model.h5")))
        with h5py.File(copy, "a") as file:
            file.attrs["model_config"] = json.dumps(stored)
        model = load(copy)
    if not dueling:
        return model
    value, advantages = (model.get_layer(part["config"]["name"]).output for part in dueling[:2])
    return keras.Model(model.input, dueling_sum(value, advantages), name=model.name)


def _dueling_parts(layers: list[Layer]) -> list[Layer] | None:
    """The Dense layers of V and A and their Lambdas, if the model ends in the sum of those."""
    named = {layer["config"]["name"]: layer for layer in layers}

    def sources(layer: Layer) -> list[Layer]:
        return [named[name] for name in _names_in(layer.get("inbound_nodes", []))]

    def is_linear(layer: Layer) -> bool:
        return layer["class_name"] == "Dense" and layer["config"]["activation"] == "linear"

    lambdas = sources(layers[-1]) if layers[-1]["class_name"] == "Add" else []
    if [layer["class_name"] for layer in lambdas] != ["Lambda"] * 2:
        return None
    heads = [source for layer in lambdas for source in sources(layer)]
    if len(heads) != 2 or not all(map(is_linear, heads)) or sources(heads[0]) != sources(heads[1]):
        return None
    heads.sort(key=lambda layer: layer["config"]["units"])
    return [*heads, *lambdas] if heads[0]["config"]["units"] == 1 else None


def _names_in(nodes: Any) -> Iterator[str]:
    """Every version refers to a tensor as [layer's name, node, place], at some depth."""
    if isinstance(nodes, list) and [*map(type, nodes[:3])] == [str, int, int]:
        yield nodes[0]
    elif isinstance(nodes, list | dict):
        for part in nodes.values() if isinstance(nodes, dict) else nodes:
            yield from _names_in(part)
