"""How a sweep fits itself to a cluster's nodes."""

from sweep_fixtures import defined, profiled

from keras_rl_parallel.runtime.process import Node, Resources
from keras_rl_parallel.sweeps.messages import Ready
from keras_rl_parallel.sweeps.planning import Capacity, Planner

GB = 1 << 30


def cluster_of(*nodes, gpus=0, others=0):
    nodes = [Node("n", cpus, its_gpus, 16 * GB) for cpus, its_gpus in nodes]
    return Capacity.of_cluster(nodes, others, Resources(gpus=gpus), Ready(0, 4.0, GB))


def test_trial_needs_follow_its_load_and_never_exceed_a_node():
    cluster = cluster_of((0, 0), (8, 0), (3, 2))
    assert (cluster.cores, cluster.gpus, len(cluster.nodes)) == (11, 0, 2)
    needs = [cluster.resources(cores, GB, 4).cpus for cores in (0.02, 0.4, 1.05, 3.9, 50)]
    assert needs == [0.25, 0.5, 1, 4, 8]
    assert cluster.resources(1, 100 * GB, 4) == Resources(1, 0, 16 * GB)
    assert [cluster.cores_for_each(trials) for trials in (1, 2, 3, 11, 12)] == [8, 4, 3, 1, 0.5]


def test_trials_that_want_gpus_count_only_nodes_with_some_and_share_them_if_they_must():
    cluster = cluster_of((8, 0), (3, 2), gpus=1)
    assert (cluster.cores, cluster.gpus) == (3, 2)
    assert [cluster.resources(0.5, 0, trials).gpus for trials in (1, 2, 3, 6)] == [1, 1, 0.5, 0.33]
    assert cluster.room_for(cluster.resources(0.5, 0, 6)) == 6


def test_sweep_plans_with_the_room_that_there_is_and_again_when_a_node_goes():
    definition = defined({"gamma": [0.1, 0.2, 0.3]}, parallel=8, fit_options={"actors": 2})
    planner = Planner(definition, profiled(definition), cluster_of((8, 0), (4, 0), others=2))
    assert planner.workers == 5 and planner.resources({"Match": 8}, 1).cpus == 8
    planner.refit(cluster_of((4, 0)))
    assert planner.workers == 2 and planner.resources({"Match": 8}, 1).cpus == 4
