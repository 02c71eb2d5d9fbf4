"""Compiles the files of `export.py` through JAX, times them, and compares the two forms' weights.

That checks XLA's code for the device and the cost of the loop, but nothing that TensorFlow does.
"""

import argparse
import re
import time
from pathlib import Path

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jaxlib.mlir import ir

DTYPES = {"f32": "float32", "i64": "int64", "i32": "int32", "ui8": "uint8", "i1": "bool"}


def made_up_inputs(text: str, count: int) -> list[np.ndarray]:
    """The same for equal shapes, as the two forms take their variables in different orders."""
    header = text[text.index("@main(") :].partition(") ->")[0]
    inputs = []
    for kind in re.findall(r"%arg\d+: tensor<([^>]*)>", header):
        *shape, dtype = kind.split("x")
        values = np.random.default_rng(0).uniform(0.001, 0.01, [*map(int, shape)])
        inputs.append(np.asarray(values * (dtype == "f32") + values * 2e4 * (dtype == "ui8")))
        inputs[-1] = inputs[-1].astype(DTYPES[dtype])
    inputs[0][...] = count
    return inputs


def run(file: Path) -> tuple[str, list[np.ndarray]]:
    device, text, capacity = jax.devices()[0], file.read_text(), int(file.stem.split("-")[-1])
    started = time.perf_counter()
    with mlir.make_ir_context():
        program = device.client.compile_and_load(
            ir.Module.parse(text),
            xla_client.DeviceList((device,)),
            compiler.get_compile_options(1, 1),
        )
    compiling = time.perf_counter() - started

    def block(count: int) -> tuple[float, list[jax.Array]]:
        inputs = jax.block_until_ready(jax.device_put(made_up_inputs(text, count)))
        started = time.perf_counter()
        outputs = jax.block_until_ready(program.execute(inputs))
        return time.perf_counter() - started, outputs

    seconds = np.median([block(capacity)[0] for _ in range(9)]) / capacity
    lines = program.hlo_modules()[0].to_string().splitlines()
    unknown = sum(" while(" in line and "known_trip_count" not in line for line in lines)
    branches = sum(" conditional(" in line for line in lines)
    summary = f"{seconds * 1e6:.0f} us an update, {unknown} loops of unknown length, "
    summary += f"{branches} branches, compiled in {compiling:.1f} s"
    return summary, [np.asarray(each) for each in block(3)[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    jax.config.update("jax_enable_x64", True)
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__)
    earlier: dict[str, np.ndarray] = {}
    for file in sorted(parser.parse_args().folder.glob("*.mlir")):
        summary, outputs = run(file)
        weights = max((each for each in outputs if each.ndim == 1), key=len)
        difference = np.abs(weights - earlier.setdefault(file.stem.split("-")[0], weights)).max()
        print(f"{file.stem}: {summary}; weights differ by {difference:.1e}", flush=True)


if __name__ == "__main__":
    main()
