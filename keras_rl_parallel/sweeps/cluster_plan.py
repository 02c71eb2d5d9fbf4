"""Runs a sweep's workers on a cluster, and keeps the plan in step with the nodes that it has."""

from pathlib import Path

from keras_rl_parallel.common.settings import given_or
from keras_rl_parallel.common.text import counted
from keras_rl_parallel.runtime.cluster.launcher import ClusterLauncher
from keras_rl_parallel.runtime.process import Resources
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.gpu_use import GpuUse
from keras_rl_parallel.sweeps.planning import Capacity, Planner
from keras_rl_parallel.sweeps.records import Round, SweepRecord
from keras_rl_parallel.sweeps.worker_pool import WorkerPool

_GUESSED_WORKER_BYTES = 2 << 30


class ClusterPlan:
    """Joins the cluster, and sizes the workers. The first start on a guess of what they need."""

    def __init__(
        self, address: str, definition: Definition, record: SweepRecord, pool: WorkerPool, log: Path
    ) -> None:
        self._definition, self._record, self._pool = definition, record, pool
        self._planned_for: Capacity | None = None
        files = definition.options.cluster_files
        pool.supervisor.launcher = self._cluster = cluster = ClusterLauncher(
            address, definition.code, files, log, "trial"
        )
        nodes = [node for node in cluster.nodes if node.cpus]
        offered = (int(sum(node.gpus for node in nodes)), int(sum(node.cpus for node in nodes)))
        self.gpu_use = GpuUse(definition, record, *offered)
        gpus = bool(self.gpu_use.numbers)
        most = max((node.memory for node in nodes if node.gpus or not gpus), default=0)
        pool.resize(resources := Resources(1, float(gpus), min(_GUESSED_WORKER_BYTES, most)), 0)
        room = cluster.room(resources)
        self.first_workers = min(room, given_or(definition.options.parallel, room))

    def capacity(self) -> Capacity:
        cluster, ready = self._cluster, self._pool.first_ready
        assert ready is not None
        return Capacity.of_cluster(cluster.nodes, cluster.cpus_of_others, cluster.resources, ready)

    def begin(self, planner: Planner) -> None:
        if not self._record.rounds:
            self._pool.resize(planner.first_need(planner.workers), planner.workers)
        asked = min(given_or(self._definition.options.parallel, 0), self._definition.trial_count)
        if planner.workers < asked and planner.workers == self.capacity().room_for(
            self._cluster.resources
        ):
            self._cluster.warn_once(
                "parallel",
                f"The cluster has room for {counted(planner.workers, 'trial')} at once, not for "
                f"{asked}. More run if nodes join.",
            )

    def begin_round(self, planner: Planner, round: Round, workers: int) -> None:
        self._pool.resize(planner.resources(round.actors, workers), workers)

    def follow(self, planner: Planner, round: Round, jobs: int) -> bool:
        """Say whether the number of workers has changed. With no node left, the plan waits."""
        capacity, before = self.capacity(), planner.workers
        if capacity.nodes and capacity != self._planned_for:
            self._planned_for = capacity
            planner.refit(capacity)
            self._cluster.resources = planner.resources(round.actors, min(planner.workers, jobs))
        return planner.workers != before
