"""What a cluster needs, as far as it can be checked without one."""

import functools
import os
import pickle
import socket
import sys
import threading
import zipfile
from pathlib import Path

import pytest
import toy_envs
from helpers import names_in, small_agent, write

import keras_rl_parallel as krp
from keras_rl_parallel.cli.main import main
from keras_rl_parallel.common import limits
from keras_rl_parallel.envs import lookup
from keras_rl_parallel.runtime.cluster import code_bundle, connection
from keras_rl_parallel.runtime.cluster.messages import ClusterStatus
from keras_rl_parallel.runtime.missing_dependencies import missing_dependency
from keras_rl_parallel.training.options import FitOptions

pytestmark = pytest.mark.skipif(os.name == "nt", reason="clusters need Linux")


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


@pytest.mark.parametrize(
    ("address", "silent", "tries"), [("ray://a:1", 2, 3), ("ray://a:1", 9, 4), ("a:1", 9, 1)]
)
def test_only_a_silent_client_server_is_tried_again(address, silent, tries, monkeypatch):
    cleared = []

    class Gateway:
        def __init__(self, spec, listener, *_):
            self.listener = listener
            cleared.append(False)

        def send(self, message):
            if len(cleared) > silent:
                self.listener.on_payload(pickle.dumps(ClusterStatus([], 0)))

        def clear(self):
            cleared[-1] = True
            self.listener.on_end(connection.Exit(-9))

    monkeypatch.setattr(connection, "LocalProcess", Gateway)
    monkeypatch.setattr(connection, "reachable", str)
    monkeypatch.setattr(connection, "_JOIN_SECONDS", 0.0)
    monkeypatch.setattr(connection, "_UPLOAD_BYTES_PER_SECOND", 1e12)
    join = functools.partial(connection.Connection, address, [], [], lambda _: None, None)
    if silent < tries:
        join().check()
    else:
        with pytest.raises(ConnectionError, match="did not let this machine in"):
            join()
    assert cleared == [True] * (tries - 1) + [silent >= tries]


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
