"""What a sweep has to run on: one machine, or the nodes of a cluster."""

import dataclasses
import math

from keras_rl_parallel.processes.child import Need, Node, room_among
from keras_rl_parallel.sweeps.messages import Ready

_PARTS_OF_A_CPU = (0.25, 0.5)
_SPARE = 0.15


@dataclasses.dataclass(frozen=True)
class Machine:
    """For a cluster, the sums over its `nodes`. A trial cannot span two of those."""

    cores: int
    memory: int
    gpus: int  # That trials use.
    worker_bytes: int
    worker_start_seconds: float
    nodes: tuple[Node, ...] = ()
    cpus_of_others: float = 0.0

    @classmethod
    def of_one(cls, node: Node, ready: Ready) -> "Machine":
        return cls(int(node.cpus), node.memory, ready.gpus, ready.bytes, ready.start_cpu_seconds)

    @classmethod
    def of_cluster(cls, nodes: list[Node], others: float, need: Need, ready: Ready) -> "Machine":
        """Only the nodes count that can give a trial something of all that it needs."""
        usable = tuple(node for node in nodes if node.cpus and (node.gpus or not need.gpus))
        cores, memory = sum(node.cpus for node in usable), sum(node.memory for node in usable)
        gpus = int(sum(node.gpus for node in usable)) if need.gpus else 0
        others *= cores / (
            sum(node.cpus for node in nodes) or 1
        )  # Ray does not say where they are.
        worker = ready.bytes, ready.start_cpu_seconds
        return cls(max(1, int(cores - others)), memory, gpus, *worker, usable, others)

    def room_for(self, need: Need) -> float:
        return room_among(self.nodes, need, self.cpus_of_others) if self.nodes else math.inf

    def cores_for_each(self, trials: int) -> float:
        if not self.nodes:
            return self.cores / trials
        least = Need(gpus=self._gpus_for_each(trials))
        fitting = (c for c in self._sizes if self.room_for(least._replace(cpus=c)) >= trials)
        return max(fitting, default=self._sizes[0])

    def need(self, cores: float, memory: float, trials: int) -> Need:
        """Of each of so many trials at once. It is never more than some node has."""
        if not self.nodes:
            return Need()
        least = cores - _SPARE * min(cores, 1)  # A measured 1.05 is 1.
        cpus = next((size for size in self._sizes if size >= least), self._sizes[-1])
        most = max((node.memory for node in self.nodes if node.cpus >= cpus), default=0)
        return Need(cpus, self._gpus_for_each(trials), min(int(memory), most))

    @property
    def _sizes(self) -> list[float]:
        """Few, as a worker starts again when its size changes."""
        largest = max(node.cpus for node in self.nodes)
        return [*_PARTS_OF_A_CPU, *range(1, int(largest) + 1)]

    def _gpus_for_each(self, trials: int) -> float:
        return self.gpus and math.floor(100 / math.ceil(trials / self.gpus)) / 100
