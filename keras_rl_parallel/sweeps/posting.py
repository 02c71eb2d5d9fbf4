"""Posts a sweep's crew to a cluster, and keeps the plan in step with the nodes that it has."""

from pathlib import Path

from keras_rl_parallel.cluster.site import Cluster
from keras_rl_parallel.common.text import counted
from keras_rl_parallel.processes.child import Need
from keras_rl_parallel.sweeps.crew import Crew
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.machine import Machine
from keras_rl_parallel.sweeps.planning import Planner
from keras_rl_parallel.sweeps.records import Round, SweepRecord
from keras_rl_parallel.training.options import given_or

_GUESSED_WORKER_BYTES = 2 << 30


class Posting:
    """Making one joins the cluster. The first workers start on a guess of what they need."""

    def __init__(
        self, address: str, definition: Definition, record: SweepRecord, crew: Crew, log: Path
    ) -> None:
        self._definition, self._record, self._crew = definition, record, crew
        self._planned_for: Machine | None = None
        files = definition.options.cluster_files
        crew.site = self._cluster = cluster = Cluster(address, definition.code, files, log, "trial")
        nodes = [node for node in cluster.nodes if node.cpus]
        training = [each for each in record.candidates if each.status == "training"]
        gpus = any(node.gpus for node in nodes) and any(map(definition.wants_gpu, training))
        most = max((node.memory for node in nodes if node.gpus or not gpus), default=0)
        crew.resize(need := Need(1, float(gpus), min(_GUESSED_WORKER_BYTES, most)), 0)
        room = cluster.room(need)
        self.first_workers = min(room, given_or(definition.options.parallel, room))

    def machine(self) -> Machine:
        cluster, ready = self._cluster, self._crew.first_ready
        assert ready is not None
        return Machine.of_cluster(cluster.nodes, cluster.cpus_of_others, cluster.need, ready)

    def begin(self, planner: Planner) -> None:
        if not self._record.rounds:
            self._crew.resize(planner.first_need(planner.workers), planner.workers)
        asked = min(given_or(self._definition.options.parallel, 0), self._definition.trial_count)
        if planner.workers < asked and planner.workers == self.machine().room_for(
            self._cluster.need
        ):
            self._cluster.warn_once(
                "parallel",
                f"The cluster has room for {counted(planner.workers, 'trial')} at once, not for "
                f"{asked}. More run if nodes join.",
            )

    def begin_round(self, planner: Planner, round: Round, workers: int) -> None:
        self._crew.resize(planner.need(round.actors, workers), workers)

    def follow(self, planner: Planner, round: Round, jobs: int) -> bool:
        """Say whether the number of workers has changed. With no node left, the plan waits."""
        machine, before = self.machine(), planner.workers
        if machine.nodes and machine != self._planned_for:
            self._planned_for = machine
            planner.refit(machine)
            self._cluster.need = planner.need(round.actors, min(planner.workers, jobs))
        return planner.workers != before
