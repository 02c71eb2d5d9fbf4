"""Stock Keras files, with JSON metadata beside the model that says how to act and train on."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, suppressed_logging
from keras_rl_parallel.common.errors import RunError, newer_format
from keras_rl_parallel.common.internals import safe_mode
from keras_rl_parallel.io.files import built_locally, local_copy
from keras_rl_parallel.io.legacy_model import read_h5_model
from keras_rl_parallel.networks.weights import Snapshot, read_weights

FORMAT_VERSION = 2
HAND_WRITTEN = "your agent"  # The algorithm of `run_parallel`.
REBUILD_ADVICE = (
    "Pass the function that builds the network to `krp.load`, as `model=` or `actor=`; the file "
    "then gives it its weights."
)
_METADATA = "keras_rl_parallel.json"  # A member of the .keras archive, or an attribute of the .h5.
_WEIGHTS = "keras_rl_parallel.float32"
_ARCHIVE = "keras_rl_parallel.keras"  # The whole .keras file, inside an .h5 that needs it.
_CHECKSUM = "keras_rl_parallel.sha256"  # An attribute of the .h5. An archive has its own.
# What zipfile and h5py raise for a damaged file.
_DAMAGE = (
    *(OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error),
)


def write_model(
    model: keras.Model | None, path: Path, metadata: dict[str, Any], flat_weights: Array | None
) -> None:
    """With no `model`, as its layers cannot describe themselves, the weights are still kept."""
    import h5py

    if path.suffix not in (".keras", ".h5"):
        raise ValueError(f"Expected a path ending in .keras, .h5 or .weights.h5. Received: {path}")
    text = json.dumps(
        {"format_version": FORMAT_VERSION, "has_model": model is not None, **metadata}
    )
    with built_locally(path) as temporary, suppressed_logging():
        if model is not None:
            type(model).save(model, temporary)  # A drop-in class's would rebuild it.
        if path.suffix == ".keras":
            with zipfile.ZipFile(temporary, "a") as archive:
                archive.writestr(_METADATA, text)
                if flat_weights is not None:
                    archive.writestr(_WEIGHTS, flat_weights.astype("<f4").tobytes())
        else:
            with h5py.File(temporary, "a") as file:
                file.attrs[_METADATA] = text
                if flat_weights is not None:
                    file[_WEIGHTS] = flat_weights
                if model is not None and _has_ops(model):
                    file[_ARCHIVE] = np.frombuffer(_as_archive(model), np.uint8)
                    warnings.warn(
                        "Keras cannot read an .h5 model with operations outside layers, such as "
                        "`x * 2` or `keras.ops.mean`. `krp.load` can; for stock Keras, use .keras.",
                        stacklevel=1,
                    )
                file.attrs[_CHECKSUM] = _checksum_of(file)


def _checksum_of(file: Any) -> str:
    """Of an open .h5 file's architecture, metadata and arrays."""
    texts = [file.attrs.get(name) for name in ("model_config", _METADATA)]
    digest = hashlib.sha256(repr(texts).encode())

    def add(name: str, member: Any) -> None:
        if hasattr(member, "dtype"):
            digest.update(name.encode() + np.asarray(member[()]).tobytes())

    file.visititems(add)
    return digest.hexdigest()


@contextlib.contextmanager
def open_h5(path: Path) -> Iterator[Any]:
    """For reading, through a Python file, so that HDF5 asks for no lock."""
    import h5py

    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        yield file


def _has_ops(model: keras.Model) -> bool:
    graphs = [getattr(layer, "operations", ()) for layer in internals.all_layers(model)]
    return any(not isinstance(step, keras.Layer) for graph in graphs for step in graph)


def _as_archive(model: keras.Model) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        model.save(file := Path(folder, "model.keras"))
        return file.read_bytes()


def _read_h5(path: Path, load: Callable[[Path], keras.Model]) -> keras.Model:
    import h5py

    with h5py.File(path, "r") as file, tempfile.TemporaryDirectory() as folder:
        if _ARCHIVE in file:
            (archive := Path(folder, "model.keras")).write_bytes(file[_ARCHIVE][:].tobytes())
            return load(archive)
    return read_h5_model(path, load)


def write_weights_only(model: keras.Model, path: Path) -> None:
    with built_locally(path) as temporary:
        model.save_weights(temporary)


def read_flat_weights(path: Path) -> Array | None:
    """All the trained weights, critics included, unless the model's own are all there is."""
    try:
        if path.suffix == ".keras":
            with zipfile.ZipFile(path) as archive:
                is_there = _WEIGHTS in archive.namelist()
                return np.frombuffer(archive.read(_WEIGHTS), "<f4") if is_there else None
        with open_h5(path) as file:
            return file[_WEIGHTS][:] if _WEIGHTS in file else None
    except _DAMAGE as error:
        raise _damaged(path, error) from None


def holds_model(path: Path) -> bool:
    """Whether it seems to be a whole model, and not weights alone or no Keras file at all."""
    with contextlib.suppress(OSError), open_h5(path) as file:
        return "model_config" in file.attrs
    return path.suffix == ".keras" and path.is_file()


def read_metadata(path: Path) -> dict[str, Any] | None:
    """The metadata, or None for a model that other code saved. Damage is a RunError."""
    import h5py

    if not path.is_file():
        raise RunError(f"There is no model at {path}.")
    if path.name.endswith(".weights.h5"):
        raise _weights_only(path)
    if path.suffix not in (".keras", ".h5") and not h5py.is_hdf5(path):
        raise RunError(f"Expected a .keras or .h5 model, or a run folder. Received: {path}")
    is_weights_only = False
    try:
        if path.suffix == ".keras":
            with zipfile.ZipFile(path) as archive:
                is_whole = archive.testzip() is None
                text = archive.read(_METADATA) if _METADATA in archive.namelist() else None
        else:
            with open_h5(path) as file:
                is_weights_only = "model_config" not in file.attrs and _METADATA not in file.attrs
                text, checksum = file.attrs.get(_METADATA), file.attrs.get(_CHECKSUM)
                is_whole = checksum is None or checksum == _checksum_of(file)
        metadata = None if text is None else json.loads(text)
        is_newer = metadata is not None and metadata["format_version"] > FORMAT_VERSION
        if not (is_whole or is_newer):
            raise ValueError("its checksum is wrong")
    except _DAMAGE as error:
        raise _damaged(path, error) from None
    if is_weights_only:
        raise _weights_only(path)
    if is_newer:
        raise newer_format(path)
    return metadata


def metadata_if_valid(path: Path) -> dict[str, Any]:
    """The metadata, or none for a file that is missing, damaged or another program's."""
    try:
        return read_metadata(path) or {}
    except RunError:
        return {}


def read_model(
    path: Path, custom_objects: dict[str, Any] | None, advice: str = REBUILD_ADVICE
) -> keras.Model:
    """Load in safe mode, which refuses to run code stored in the file."""

    def load(file: Path) -> keras.Model:
        return keras.models.load_model(file, custom_objects, compile=False, safe_mode=True)

    try:
        with suppressed_logging(), safe_mode(), local_copy(path) as file:
            return load(file) if path.suffix == ".keras" else _read_h5(file, load)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        if unknown := re.findall(r"(?:Could not locate \w+|Unknown \w+:) '([\w>]+)'", str(error)):
            name = unknown[-1].rpartition(">")[2]
            reason = f'it needs `custom_objects={{"{name}": {name}}}`. Or: {advice}'
        elif "Lambda" in str(error) and "safe_mode" in str(error):
            reason = (
                f"it holds a Lambda that is not a known one, and stored code is never run. {advice}"
            )
        elif "deserializ" in str(error):
            cause = str(error).strip().rpartition("\n")[2][:300]
            reason = f"a layer cannot be rebuilt from its config ({cause}). {advice}"
        raise RunError(f"Could not load {path}: {reason}") from None


def _damaged(path: Path, error: Exception) -> RunError:
    return RunError(
        f"{path} is not a whole {path.suffix} model ({error}). Copy it again, or use one "
        "from the run's best/ folder."
    )


def _weights_only(path: Path) -> RunError:
    return RunError(
        f"{path} holds weights but no model. Make the agent, then call "
        "`agent.model.load_weights(path)`, or a drop-in class's `load` or `load_weights`."
    )


def read_snapshot(path: Path, model: keras.Model | None = None) -> Snapshot:
    """All of a file's weights. `model` is the file's own, if that is loaded already."""
    weights = read_flat_weights(path)
    if weights is None:
        weights = read_weights((model or read_model(path, None)).weights)
    return Snapshot(weights, (read_metadata(path) or {}).get("updates", 0))
