"""What a run's actors ask of the machine or the cluster that they run on."""

import math

from keras_rl_parallel.cluster.site import Cluster
from keras_rl_parallel.common.machine import usable_cores
from keras_rl_parallel.processes.child import Need, Site
from keras_rl_parallel.training.options import FitOptions, given_or
from keras_rl_parallel.training.plan import WAITING_SHARE

_LEAST_CPUS = 0.1
_RELAY_BYTES = 100_000_000


def cores_of(site: Site) -> int:
    return max(1, site.room(Need()) if isinstance(site, Cluster) else usable_cores())


def first_actors(options: FitOptions, site: Site, *, is_script: bool) -> int:
    """Those that start before the env is measured.

    Each takes a CPU of a cluster. If there may be too few for that, one goes ahead to find out
    whether the env only waits, and so needs less.
    """
    actors = given_or(options.actors, 1)
    if not isinstance(site, Cluster):
        return actors
    room = site.room(Need())
    if options.is_sync and actors > room:
        raise ValueError(
            f'With mode="sync" every actor must run, but the cluster has room for {room} '
            f"of {actors}. Lower `actors`, or add nodes."
        )
    if options.is_sync or is_script or (options.actors != "auto" and actors <= room):
        return actors
    site.need = Need(_LEAST_CPUS)
    return 1


def actors_need(busy_share: float, actor_bytes: int) -> Need:
    cpus = 1.0
    if busy_share < WAITING_SHARE:
        cpus = max(1, math.ceil(busy_share / 0.8 / _LEAST_CPUS)) * _LEAST_CPUS
    return Need(round(cpus, 2), 0, actor_bytes + _RELAY_BYTES)
