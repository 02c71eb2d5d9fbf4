import functools

import keras
import pytest
import toy_envs
from sweep_fixtures import defined, planner_for

import keras_rl_parallel as krp
from keras_rl_parallel.cli.main import new_parser
from keras_rl_parallel.sweeps import worker
from keras_rl_parallel.sweeps.gpu_use import GpuUse

RATES = {"learning_rate": [1e-4 * n for n in range(1, 17)]}


def wide():
    return keras.Sequential([keras.layers.Dense(n) for n in (1500, 1500, 2)])


def narrow():
    return keras.Sequential([keras.layers.Dense(n) for n in (24, 2)])


def use_of(agents, gpus=2, cores=32, **options):
    definition = defined(RATES, agents, [toy_envs.Match], **options)
    use = GpuUse(definition, record := definition.new_record(), gpus, cores)
    return use.numbers, {each.agent for each in record.candidates if use.is_for(each)}


def test_small_networks_get_a_worker_for_each_core_though_there_are_gpus():
    numbers, _ = use_of({"default": krp.D3QN, "own": functools.partial(krp.D3QN, model=narrow)})
    planner, _ = planner_for(defined(RATES), cores=32, gpus=len(numbers))
    assert numbers == () and planner.workers == 32


def test_large_networks_get_the_gpus_and_small_ones_among_them_do_not():
    agents = {
        "own": functools.partial(krp.D3QN, model=wide),
        "hidden": functools.partial(krp.D3QN, hidden=[1500, 1500]),
        "native": functools.partial(krp.D3QN, hidden=[256, 256], learner="native"),
        "small": functools.partial(krp.D3QN, hidden=[8]),
    }
    assert use_of(agents, cores=8) == ((0, 1), {"own", "hidden"})
    assert use_of(agents, gpus=0) == use_of(agents, devices="cpu") == ((), set())
    assert use_of(agents, devices=[1]) == ((1,), {"own", "hidden", "small"})


def test_devices_that_a_sweep_cannot_use_are_refused():
    with pytest.raises(ValueError, match="asks for GPU:0, GPU:2, but the sweep finds 2 GPUs"):
        use_of({"a": krp.D3QN}, devices=[0, 2])
    with pytest.raises(ValueError, match="asks for all GPUs, but the sweep finds 0"):
        use_of({"a": krp.D3QN}, gpus=0, devices="all")
    with pytest.raises(ValueError, match="on a cluster, as Ray hands out"):
        defined(devices=[0], cluster="auto")
    with pytest.raises(TypeError, match="Pass `devices` to the sweep itself"):
        defined(agents={"a": functools.partial(krp.D3QN, devices=[0])})
    with pytest.raises(TypeError, match="argument of the sweep itself"):
        defined({"devices": ["cpu", "all"]})
    assert new_parser().parse_args(["sweep", "x.toml", "--devices", "0,1"]).devices == [0, 1]


@pytest.mark.parametrize(
    ("numbers", "slot", "visible"), [((), 0, []), ((1, 3), 0, ["b"]), ((1, 3), 3, ["d"])]
)
def test_a_worker_sees_only_its_own_gpu(numbers, slot, visible, monkeypatch):
    calls = []
    monkeypatch.setattr(worker.tf.config, "list_physical_devices", lambda kind: list("abcd"))
    monkeypatch.setattr(worker.tf.config, "set_visible_devices", lambda *given: calls.append(given))
    worker.take_gpu.__wrapped__(numbers, slot)
    assert calls == [(visible, "GPU")]
