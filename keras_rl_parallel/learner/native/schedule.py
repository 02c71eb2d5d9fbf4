"""Orders kernels into phases, and fuses neighbouring loops.

Within a phase each thread runs its own part of every kernel without waiting for the others. So a
kernel joins the phase of one that it depends on only if each part needs nothing but the same part
of that one. A network's forward and backward passes are then a single phase, split by samples, and
its gradients and optimizer another, split by the rows of the weights.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keras_rl_parallel.learner.native.kernels import UNSPLIT, Access, Kernel, Loop, all_reads
from keras_rl_parallel.learner.native.tensors import Buffer


class _Dependency(NamedTuple):
    """Two uses of the same memory, of which at least one writes."""

    earlier: int
    later: int
    gap: int  # 1 if the later kernel must wait for all parts of the earlier one, or else 0.
    is_pointwise: bool  # Both use the same view, so that one loop can run both for each element.


def schedule(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    kernels = _without_dead_kernels(kernels)
    following: list[list[_Dependency]] = [[] for _ in kernels]
    phases = [0] * len(kernels)
    for each in _dependencies(kernels):
        following[each.earlier].append(each)
        phases[each.later] = max(phases[each.later], phases[each.earlier] + each.gap)

    # From the last back, each loop moves down to its first successor, and joins it if it can.
    homes = list(range(len(kernels)))  # The kernel that each has joined.
    groups = [[kernel] for kernel in kernels]
    for number, kernel in reversed(list(enumerate(kernels))):
        if isinstance(kernel, Loop) and (successors := following[number]):
            phases[number] = min(phases[each.later] - each.gap for each in successors)
            phase, home = min((phases[each.later], homes[each.later]) for each in successors)
            is_pointwise = all(d.is_pointwise for d in successors if homes[d.later] == home)
            if phase == phases[number] and is_pointwise and _can_join(kernel, kernels[home]):
                homes[number] = home
                groups[home].insert(0, groups[number].pop())

    fused = {number: _fused(group) for number, group in enumerate(groups) if group}
    read = {access.tensor.buffer for kernel in fused.values() for access in all_reads(kernel)}
    ordered: list[list[Kernel]] = [[] for _ in range(max(phases, default=0) + 1)]
    for number, kernel in fused.items():
        ordered[phases[number]].append(_without_dead_stores(kernel, read))
    return [phase for phase in ordered if phase]


def _without_dead_kernels(kernels: Sequence[Kernel]) -> list[Kernel]:
    read: set[Buffer] = set()
    live = []
    for kernel in reversed(kernels):
        if any(_is_needed(access.tensor.buffer, read) for access in kernel.writes):
            live.append(kernel)
            read.update(access.tensor.buffer for access in all_reads(kernel))
    return live[::-1]


def _without_dead_stores(kernel: Kernel, read: set[Buffer]) -> Kernel:
    if not isinstance(kernel, Loop):
        return kernel
    stores = (x._replace(is_kept=_is_needed(x.target.buffer, read)) for x in kernel.stores)
    return dataclasses.replace(kernel, stores=tuple(stores))


def _is_needed(buffer: Buffer, read: set[Buffer]) -> bool:
    return buffer.kind != "temporary" or buffer in read


def _dependencies(kernels: Sequence[Kernel]) -> Iterator[_Dependency]:
    """All of them, in the order of their later kernels."""
    reads: defaultdict[Buffer, list[tuple[int, Access]]] = defaultdict(list)
    writes: defaultdict[Buffer, list[tuple[int, Access]]] = defaultdict(list)
    for later, kernel in enumerate(kernels):
        own_reads = all_reads(kernel)
        pairs = [(x, other) for x in own_reads for other in writes[x.tensor.buffer]]
        for x in kernel.writes:
            pairs += [(x, other) for other in reads[x.tensor.buffer] + writes[x.tensor.buffer]]
        for own, (earlier, other) in pairs:
            (start, end), (other_start, other_end) = own.tensor.span(), other.tensor.span()
            if start <= other_end and other_start <= end:
                is_unsplit = kernel.split == kernels[earlier].split == UNSPLIT
                gap = not (is_unsplit or _are_aligned(own, other))
                yield _Dependency(earlier, later, gap, own.tensor == other.tensor)
        for uses, accesses in ((reads, own_reads), (writes, kernel.writes)):
            for access in accesses:
                uses[access.tensor.buffer].append((later, access))


def _are_aligned(first: Access, second: Access) -> bool:
    """Whether different parts of two kernels never touch the same element."""
    if first.axis is None or second.axis is None:
        return False
    (count, stride, start, end), other = (rows_of(each) for each in (first, second))
    are_in_one_row = max(end, other[3]) - min(start, other[2]) < stride
    return first == second or ((count, stride) == other[:2] and are_in_one_row)


def rows_of(access: Access) -> tuple[int, int, int, int]:
    """Along a split access's axis: the count, the stride, and the span of the first index."""
    tensor, axis = access
    assert axis is not None
    return tensor.shape[axis], tensor.strides[axis], *tensor.at(axis, 0).span()


def _can_join(loop: Loop, later: Kernel) -> bool:
    return (
        isinstance(later, Loop)
        and not loop.reduced
        and (loop.shape, loop.split_axis, loop.guard)
        == (later.shape, later.split_axis, later.guard)
    )


def _fused(group: Sequence[Kernel]) -> Kernel:
    if not isinstance(last := group[-1], Loop):
        return last
    stores = [store for loop in group if isinstance(loop, Loop) for store in loop.stores]
    return dataclasses.replace(last, stores=tuple(stores))
