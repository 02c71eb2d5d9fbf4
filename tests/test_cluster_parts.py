"""What a cluster needs, as far as it can be checked without one."""

import functools
import json
import pickle
import shutil
import socket
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from helpers import names_in, small_agent, write
from sweep_fixtures import defined, profiled

import keras_rl_parallel as krp
from keras_rl_parallel.cli.main import main
from keras_rl_parallel.common import limits
from keras_rl_parallel.envs import lookup
from keras_rl_parallel.runtime.cluster import code_bundle
from keras_rl_parallel.runtime.missing_dependencies import missing_dependency
from keras_rl_parallel.runtime.process import Node, Resources
from keras_rl_parallel.sweeps.folder_sync import FilePiece, FolderSync
from keras_rl_parallel.sweeps.messages import Ready
from keras_rl_parallel.sweeps.planning import Capacity, Planner
from keras_rl_parallel.training.options import FitOptions

GB = 1 << 30


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (" auto\n", "auto"),
        ("10.0.0.5:6380 ", "10.0.0.5:6380"),
        ("desk", "desk:6379"),
        ("[::1]", "[::1]:6379"),
        ("ray://desk/", "ray://desk:10001"),
    ],
)
def test_address_is_read_as_people_write_it(given, plain):
    assert FitOptions(steps=1, cluster=given).cluster == plain


@pytest.mark.parametrize("given", ["local", "", "http://desk:8265", "desk:port", "a b", True, 6379])
def test_other_addresses_are_refused_and_none_can_start_a_cluster(given):
    with pytest.raises((ValueError, TypeError), match="`cluster` to be the address of a running"):
        small_agent().fit(10, cluster=given)
    assert names_in() == []


def test_rays_own_variable_cannot_start_a_cluster_either(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ValueError, match="RAY_ADDRESS"):
        small_agent().fit(10, cluster="auto", run_dir=None)


def test_without_ray_the_install_command_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match="pip install ray"):
        krp.sweep([krp.D3QN], [toy_envs.Match], steps=100, cluster="auto")
    assert main(["train", "toy_envs:Match", "--cluster", "auto"]) == 1
    assert "pip install ray" in capsys.readouterr().err and names_in() == []


def test_closed_port_fails_at_once_and_frees_the_folder():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"No Ray cluster answers at {address}"):
            small_agent().fit(10, cluster=address, run_dir="run")
        with pytest.raises(ConnectionError, match="No Ray cluster answers"):
            krp.sweep([krp.D3QN], [toy_envs.Match], steps=100, cluster=address, run_dir="sweep")
    assert names_in() == ["run"] and names_in("run") == ["logs"]


def test_env_that_cannot_leave_this_process_is_refused():
    env = toy_envs.Match()
    env.lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be copied to the cluster's nodes"):
        small_agent(env).fit(10, cluster="auto")
    with pytest.raises(ValueError, match="Leave out `actors` or `cluster`"):
        small_agent().fit(10, cluster="auto", actors=0)


@pytest.mark.parametrize(
    ("failure", "package"),
    [
        ("ModuleNotFoundError: No module named 'sim.core'", "sim"),
        ("ValueError: The env's module 'sim' was not found. Install it", "sim"),
        ("gymnasium.error.DependencyNotInstalled: Box2D is not installed", "Box2D"),
    ],
)
def test_missing_dependency_is_told_from_the_failure_on_nodes_only(failure, package):
    assert missing_dependency("desk", failure).startswith(
        f"The node desk lacks the package '{package}'"
    )
    assert (
        missing_dependency(None, failure) is missing_dependency("desk", "KeyError: 'sim'") is None
    )


def test_missing_dependency_that_an_env_only_logged_is_not_taken_for_the_cause():
    logged = "ModuleNotFoundError: No module named 'optional'"
    assert missing_dependency("desk", f"Actor 0 exited with code 1 while running.\n\n{logged}")
    assert not missing_dependency("desk", f"Actor 0 hung for 30 s and was killed.\n\n{logged}")
    assert not missing_dependency("desk", f"Actor 0 failed:\n\n{logged}\n\nKeyError: 'sim'")


def packed(*code, listed=()):
    code_bundle.pack(code, listed, archive := Path("../code.zip"))
    here = f"krp-files{Path.cwd()}/"
    with zipfile.ZipFile(archive) as zipped:
        assert "keras_rl_parallel/runtime/cluster/relay.py" in zipped.namelist()
        assert not [name for name in zipped.namelist() if "site-packages" in name]
        return sorted(
            name.removeprefix(here) for name in zipped.namelist() if name.startswith(here)
        )


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(tmp_path / "project")
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if name.startswith("krp_env_"):
            del sys.modules[name]


def test_the_bundle_is_the_code_and_the_listed_files_and_no_more(project):
    source = """
        import numpy, pathlib

        def make(number):
            import late, plain_folder.part
            from game import rules
            open(f"maps/map{number}.csv"), open(f"robot{number}.urdf"), open("../..")
            return pathlib.Path(__file__).parent.parent / "assets", "outputs", "sim:Sim", ".json"
    """
    write("src/env.py", source)
    code = ["late.py", "sim.py", "plain_folder/part.py", "game/__init__.py"]
    data = ["maps/map1.csv", "robot1.urdf", "assets/deep/é b.bin", "given[1].cfg"]
    unwanted = ["other.py", "keys.json", "assets/.secret", "assets/venv/pyvenv.cfg"]
    for name in [*code, *data, *unwanted, "game/art/a.png", "outputs/run/episodes.csv"]:
        write(name, "")
    make = functools.partial(lookup.find(lookup.absolute("src/env.py:make")), Path("given[1].cfg"))

    assert packed(make) == sorted([*code, "src/env.py"])
    listed = ["maps", "*.urdf", "assets", "given[1].cfg"]
    assert packed(make, listed=listed) == sorted([*code, *data, "src/env.py"])


def test_listed_files_that_are_missing_or_too_large_are_refused(project, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES_TO_NODES", 5_000_000)
    write("huge/world.dat", "1" * 6_000_000)
    with pytest.raises(ValueError, match=r"largest is huge/world\.dat.*at most"):
        packed(listed=["huge"])
    with pytest.raises(ValueError, match=r"`cluster_files` lists maps/\*\.txt, but there is no"):
        packed(listed=["maps/*.txt"])


def test_file_that_a_node_lacks_is_an_error_that_says_to_list_it(project):
    file = write("maps/a.txt", "")
    for name in (file, f"/tmp/ray/krp-files{file.absolute()}"):
        failure = f"Actor 0 failed:\n\nFileNotFoundError: [Errno 2] No such file: '{name}'"
        assert "cluster_files=['maps/a.txt']" in missing_dependency("spare", failure)
    assert (
        missing_dependency(None, failure)
        is missing_dependency("spare", failure.replace("a.txt", "b"))
        is None
    )


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(f.relative_to(folder)): f.read_bytes() for f in files if ".arriving" not in f.parts}


def test_synced_folders_agree_after_random_changes_on_either_side_and_send_only_those():
    rng, sides = np.random.default_rng(0), [FolderSync("k", Path(name)) for name in "ab"]
    for _ in range(40):
        source, target = rng.permutation(sides)
        before, sent = contents(source.folder), []
        for number in rng.choice(8, 3).tolist():
            file = source.folder / f"in {number % 2}" / f"é{number}.{['json', 'npz'][number > 3]}"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            if size := rng.choice([0, 9, 99, 3 << 20], p=[0.3, 0.3, 0.3, 0.1]):
                file.write_bytes(rng.bytes(size))
        source.send(sent.append)
        for message in sent:
            target.take(pickle.loads(pickle.dumps(message)))
        after = contents(source.folder)
        assert contents(target.folder) == after
        changed = {name for name in after if before.get(name) != after[name]}
        assert {message.name for message in sent if isinstance(message, FilePiece)} == changed


def test_synced_folder_holds_a_whole_checkpoint_whenever_the_link_breaks_or_the_run_writes_on():
    def checkpoint(number):
        write(f"node/checkpoints/{number}.npz", "arrays")
        write(f"node/checkpoints/{number}.json", json.dumps([f"{number}.npz"]))
        for old in Path("node/checkpoints").glob(f"{number - 1}.*"):
            old.unlink()

    def post(message):
        home.take(message)
        markers = list(Path("home/checkpoints").glob("*.json"))
        assert len(markers) == 1 and markers[0].with_suffix(".npz").read_text() == "arrays"
        if written := next(later, None):
            checkpoint(written)

    node, home, later = FolderSync("k", Path("node")), FolderSync("k", Path("home")), iter([3, 4])
    checkpoint(1)
    write("node/logs/owner-1.json", "{}")
    write("node/best/.half-written.keras", "")
    node.send(home.take)
    checkpoint(2)
    write("home/notes.txt", "the user's")
    node.send(post)
    shutil.rmtree("node")
    assert sorted(contents("home")) == ["checkpoints/4.json", "checkpoints/4.npz", "notes.txt"]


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
