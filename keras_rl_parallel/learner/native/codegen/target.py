"""The processor that code is made for."""

from __future__ import annotations

import functools
from typing import NamedTuple

from llvmlite import binding


class Target(NamedTuple):
    """A processor, in LLVM's names. `features` is a list such as "+avx2,+fma"."""

    triple: str
    cpu: str
    features: str
    lanes: int  # The float32 numbers in a vector register.
    panels: tuple[int, ...]  # How many columns a product may hold in registers, narrowest first.

    @classmethod
    def of(cls, triple: str, cpu: str, features: str) -> Target:
        has = set(features.split(","))
        if "+avx512f" in has:
            return cls(triple, cpu, features, 16, (16, 32, 64))
        if "+avx" in has:
            return cls(triple, cpu, features, 8, (16,))
        has_32_registers = triple.startswith(("aarch64", "arm64"))
        return cls(triple, cpu, features, 4, (16 if has_32_registers else 8,))

    @property
    def most_sparse_density(self) -> float:
        """The share of numbers other than zero up to which a product gains by skipping zeros.

        On AVX2 the two ways are level at about 0.7. Other vectors have a cautious estimate.
        """
        return 0.65 if self.lanes == 8 else 0.25

    @property
    def vector_name(self) -> str:
        known = {"+avx512f": "AVX-512", "+avx2": "AVX2", "+avx": "AVX"}
        found = (name for feature, name in known.items() if feature in self.features.split(","))
        return next(found, "SSE" if self.is_x86 else "NEON")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


@functools.cache
def host() -> Target:
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # On Apple's processors, where the name implies them.
        features = ""
    return Target.of(binding.get_process_triple(), binding.get_host_cpu_name(), features)
