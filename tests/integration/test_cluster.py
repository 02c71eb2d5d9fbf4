"""Runs and sweeps on a real Ray cluster that stays healthy."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import ray_lab
from cluster_scripts import User
from helpers import eventually, write

import keras_rl_parallel as krp

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    if reason := ray_lab.why_not_here():
        pytest.skip(reason)
    with ray_lab.Lab(hidden=[tmp_path_factory.getbasetemp()]) as lab:
        yield lab


@pytest.fixture(autouse=True)
def in_own_folder_and_leaving_no_process(tmp_path, monkeypatch, lab):
    monkeypatch.chdir(tmp_path)
    yield
    lab.await_idle()
    assert not [command for command in lab.head.commands() if "keras_rl_parallel" in command]


def test_nodes_have_no_route_out_and_no_tensorflow(lab):
    for node in lab.nodes.values():
        assert [line.split()[0] for line in node.shell("ip route").splitlines()] == ["10.77.0.0/24"]
    code = "from importlib.util import find_spec as f; print(f('keras'), f('keras_rl_parallel'))"
    assert lab.nodes["one"].shell(f'{lab.bare_python} -c "{code}"') == "None None\n"


def test_remote_actors_alone_learn_cartpole_and_each_version_of_the_weights_goes_out_once(lab):
    script = f"""
        from keras_rl_parallel.runtime.cluster import connection, messages

        sent, send = [], connection.Connection.send
        connection.Connection.send = lambda self, it: (sent.append(it), send(self, it))
        agent = krp.D3QN(located(gymnasium.make, "CartPole-v1"))
        stop, nodes = krp.callbacks.StopOn("evaluation", 195), Nodes()
        history = agent.fit(
            100_000, actors=4, cluster="{ray_lab.CLUSTER}", run_dir="run", callbacks=[stop, nodes]
        )
        puts = [it.payload for it in sent if isinstance(it, messages.Put)]
        steps = [it.step for it in sent if isinstance(it, messages.Instruct)]
        tell(
            nodes=nodes.episodes,
            keras=list(nodes.keras),
            best=max(each["mean"] for each in history.evaluations),
            restarts=history.restarts,
            due=agent._run.schedule.updates_due,
            puts=[len(puts), len(set(puts))],
            uses=sum(len(getattr(step, "keys", ())) for step in steps),
            drops=sum(isinstance(it, messages.Drop) for it in sent),
        )
    """
    seen = User(lab, script).last()

    assert seen["best"] >= 195 and seen["restarts"] == seen["due"] == 0
    assert set(seen["nodes"]) == {"one", "two"} and seen["keras"] == [False]
    assert seen["uses"] > seen["puts"][0] == seen["puts"][1] > 10
    assert seen["drops"] > seen["puts"][0] - 10
    assert krp.load("run/best.keras", env="CartPole-v1").evaluate(5, actors=0).mean > 60


def test_controller_and_curriculum_reach_the_nodes(lab):
    script = """
        class Harder(krp.callbacks.Callback):
            def on_evaluation_end(self, logs):
                scores.append(logs["mean"])
                self.agent.envs.set_attr("level", 1)
                levels.extend(self.agent.envs.call("level"))

        scores, levels, agent = [], [], krp.D3QN(toy_envs.Levelled, seed=0, **SMALL)
        options = {"actors": 2, "envs_per_actor": 1, "cluster": "auto", "callbacks": [Harder()]}
        agent.fit(200, demonstrations=lambda seen: int(seen.argmax()), verbose=0, **options)
        tell(scores=[scores[0], scores[-1]], levels=sorted({*levels}))
    """
    assert User(lab, script).last() == {"scores": [5, -45], "levels": [1]}


def test_env_reaches_the_nodes_from_a_cell_a_script_a_module_and_a_file(lab):
    write("rules/__init__.py", "")
    write("rules/pay.py", "PAY = 3")
    write("levels/level2.txt", "4")
    write("near", "2")
    write("bonus", "1")
    write("diary.txt", "nobody's business")
    write(
        "my envs/é maze.py",
        """
        import pathlib, toy_envs

        class Maze(toy_envs.Toy):
            def reward(self, action):
                import neighbour
                print("in the maze")
                assert not pathlib.Path("diary" + ".t"[:self.t + 2] + "xt").exists()
                return neighbour.PAY
        """,
    )
    write("my envs/neighbour.py", "PAY = 5")
    write(
        "mine.py",
        """
        import gymnasium, toy_envs

        class Mine(toy_envs.Toy):
            def reward(self, action):
                from rules.pay import PAY
                return PAY

        gymnasium.register("Mine-v0", "mine:Mine")
        """,
    )
    script = """
        import linecache

        BONUS = Path(__file__).parent / "bonus"

        class InScript(toy_envs.Toy):
            def reward(self, action, level=2):
                files = Path(f"levels/level{level}.txt"), Path(__file__).parent / "near", BONUS
                return sum(float(file.read_text()) for file in files)

        cell = "class InCell(toy_envs.Toy):\\n    def reward(self, action): return 9\\n"
        linecache.cache["<cell>"] = 0, None, cell.splitlines(True), "<cell>"
        exec(compile(cell, "<cell>", "exec"))

        def returns(env, other, **options):
            agent = krp.D3QN(env, **SMALL)
            history = agent.fit(60, actors=1, cluster="auto", eval_env=other, verbose=0, **options)
            return set(history.history["episode_return"]).pop(), history.evaluations[-1]["mean"]

        found = returns(InScript, InCell, cluster_files=["levels", "near", "bonus"])
        found += returns("mine:Mine-v0", "my envs/é maze.py:Maze", run_dir="r")
        tell(returns=found, warned=warned)
    """
    assert User(lab, script).last() == {"returns": [35, 45, 15, 25], "warned": []}
    assert "in the maze" in Path("r/logs/actor-0.log").read_text()


def test_crashes_and_hangs_on_nodes_are_survived_and_a_run_resumes_here_and_there(lab):
    script = """
        def crash(env):
            os._exit(3)

        def hang(env):
            time.sleep(1000)

        def flaky(index):
            flag = Path(os.environ.get("KRP_SCRATCH", "."), "has failed")
            return toy_envs.FaultyOnce(flag, [crash, hang][index % 2], at=20)

        options = {"actors": 2, "envs_per_actor": 1, "run_dir": "run", "resume": True, "verbose": 0}
        slow = functools.partial(toy_envs.Sleepy, 0.002)
        agent = krp.D3QN(flaky, **SMALL)
        stop = krp.callbacks.StopOn(lambda logs: agent.history.restarts, 2)
        first = agent.fit(
            10**7, cluster="auto", step_timeout=3, callbacks=[stop], eval_every=None, **options
        )
        faults = list(warned)
        here = krp.D3QN(slow, **SMALL).fit(first.steps + 200, **options)
        there = krp.D3QN(slow, **SMALL).fit(first.steps + 400, cluster="auto", **options)
        tell(faults=faults, steps=[here.steps - first.steps, there.steps - first.steps],
             score=there.evaluations[-1]["mean"])
    """
    seen = User(lab, script).last()

    crash, hang = sorted(seen["faults"], key=lambda fault: "hung" in fault)
    assert re.match(r"On the node 10.77.0.\d \((one|two)\): Actor 0 exited with code 3", crash)
    assert "Actor 1 hung" in hang and "in hang" in hang and "keras_rl_parallel" not in hang
    assert seen["steps"] == [200, 400] and seen["score"] == 5


def test_too_many_actors_are_told_of_unless_they_only_wait_and_a_missing_dependency_is_named(lab):
    script = """
        class Spinning(toy_envs.Match):
            def reward(self, action):
                until = time.process_time() + 0.004
                while time.process_time() < until:
                    pass
                return super().reward(action)

        class Needy(toy_envs.Match):
            def __init__(self):
                import tqdm
                super().__init__()

        def actors_of(env, count, is_enough):
            agent, seen = krp.D3QN(env, **SMALL), set()
            stop = krp.callbacks.StopOn(lambda logs: is_enough(seen.add(logs["actor"]) or seen), 1)
            history = agent.fit(
                20_000, actors=count, cluster="auto", callbacks=[stop], eval_episodes=6, verbose=0
            )
            return len(seen), len(history.evaluations[-1]["returns"])

        seen = actors_of(Spinning, 6, lambda seen: len(seen) >= 4 and bool(warned))
        tell(seen=seen, warned=warned)
        warned.clear()
        waiting = functools.partial(toy_envs.Sleepy, 0.05)
        tell(seen=actors_of(waiting, 6, lambda seen: len(seen) == 6), warned=warned)
        errors = []
        for env, options in [(Needy, {}), (Spinning, {"actors": 5, "mode": "sync"})]:
            try:
                krp.D3QN(env).fit(100, cluster="auto", verbose=0, **options)
            except (krp.EnvError, ValueError) as error:
                errors.append(str(error))
        tell(errors=errors)
    """
    user = User(lab, script)
    computing, waiting, (missing, sync) = user.next(), user.next(), user.last()["errors"]

    assert computing["seen"] == [4, 6]
    assert computing["warned"][0].startswith("The cluster has room for 4 of 6 actors: each needs 1")
    assert waiting == {"seen": [6, 6], "warned": []}
    assert re.match(r"The node 10.77.0.\d \((one|two)\) lacks the package 'tqdm'. Inst", missing)
    assert "room for 4 of 5" in sync


def test_hand_written_agent_acts_on_nodes_that_have_no_tensorflow(lab):
    script = """
        import numpy as np
        from handwritten_agents import Matcher, train

        agent, options = Matcher(), {"actors": 2, "episodes": 60, "cluster": "auto", "verbose": 0}
        history = krp.run_parallel(
            train, agent, toy_envs.Match, learner_methods=["remember", "replay"], **options
        )
        tell(restarts=history.restarts, best=agent.model.predict(np.eye(2)).argmax(1).tolist())
    """
    assert User(lab, script).last() == {"restarts": 0, "best": [0, 1]}


def test_sync_run_gives_the_weights_of_a_local_one_and_a_users_loop_takes_turns_for_room(lab):
    script = """
        from keras_rl_parallel.compat.pylessons import DQNAgent

        def weights(**options):
            agent = krp.D3QN(toy_envs.Jittery, seed=0, **SMALL)
            agent.fit(300, actors=2, mode="sync", verbose=0, **options)
            return [each.tolist() for each in agent.model.get_weights()]

        is_same = weights(cluster="auto") == weights(cluster="ray://head") == weights()
        agent = DQNAgent("CartPole-v1")
        history = agent.run_parallel(episodes=10, actors=5, cluster="auto", verbose=0)
        tell(is_same=is_same, actors=sorted(history.history["actor"]))
    """
    assert User(lab, script).last() == {"is_same": True, "actors": sorted([*range(5)] * 2)}


def test_ppo_with_a_memory_learns_from_vector_envs_on_the_nodes(lab):
    script = """
        from gymnasium.vector import SyncVectorEnv

        settings = {"recurrent": "gru", "sequence_length": 4, "learning_rate": 1e-2, "gamma": 0.3}
        agent = krp.PPO(lambda: SyncVectorEnv([toy_envs.Match] * 4), seed=0, **settings)
        history = agent.fit(4000, actors=2, cluster="auto", verbose=0)
        tell(steps=history.steps, best=max(logs["mean"] for logs in history.evaluations))
    """
    assert User(lab, script).last() == {"steps": 4000, "best": 5}


def test_killed_run_leaves_nothing_on_the_nodes(lab):
    script = """
        import subprocess

        class Parent(toy_envs.Sleepy):
            def reset(self, **options):
                if not hasattr(self, "helper"):
                    self.helper = subprocess.Popen(["sleep", "987"], start_new_session=True)
                return super().reset(**options)

        class Die(krp.callbacks.Callback):
            def on_episode_end(self, episode, logs):
                tell(is_running=True)
                sys.stdin.readline()
                os.system("pkill -9 -f 'cluster[.]gateway'")
                os.kill(os.getpid(), 9)

        krp.D3QN(lambda: Parent(0.01)).fit(10**6, actors=2, cluster="auto", callbacks=[Die()])
    """

    def helpers():
        return [c for n in lab.nodes.values() for c in n.commands() if c == "sleep 987"]

    user = User(lab, script, stdin=subprocess.PIPE)
    assert user.next() and helpers()
    user.process.communicate("\n")
    eventually(lambda: not helpers(), 40)


@pytest.mark.parametrize("address", ["10.77.0.1:6380", "10.77.0.1:7000", "10.77.0.3:6379"])
def test_address_where_no_cluster_answers_fails_within_30_seconds(lab, address):
    """A closed port, one where something else listens in silence, and a worker's."""
    script = f"""
        import socket

        silent, agent = socket.create_server(("10.77.0.1", 7000)), krp.D3QN("CartPole-v1")
        started = time.monotonic()
        try:
            agent.fit(1000, cluster="{address}", run_dir="run")
        except ConnectionError as error:
            tell(error=str(error), seconds=time.monotonic() - started)
    """
    seen = User(lab, script).last()
    assert address in seen["error"] and seen["seconds"] < 30
    assert not Path("run/config.json").exists()


def test_the_manuals_sample_runs(lab):
    page = (ray_lab.ROOT / "docs/clusters.md").read_text()
    sample = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    sample = sample.replace("1_000_000", "300").replace("actors=16", "actors=2")
    write("my_env.py", "from toy_envs import Match as MyEnv")
    assert User(lab, f"{sample}tell(steps=agent.history.steps)").last() == {"steps": 300}


def test_sweep_runs_on_both_nodes_and_its_runs_come_home(lab):
    write(
        "sweep.toml",
        """
        envs = ["noting.py:Noting"]
        seeds = 1
        steps = 1200
        parallel = 2
        run_dir = "sweep"

        [agents.a]
        algorithm = "d3qn"
        gamma = 0.3
        hidden = [16]
        batch_size = 16
        warmup_steps = 20
        n_step = 1
        updates_per_step = 1

        [space]
        learning_rate = [1e-9, 2e-9, 1e-2, 3e-9]
        """,
    )
    source = """
        import platform, toy_envs

        def Noting():
            print("made on", platform.node())
            return toy_envs.Recall()
    """
    write("noting.py", source)
    command = ["-m", "keras_rl_parallel", "sweep", "sweep.toml", "--cluster=auto", "--resume"]

    refused = lab.start(*command, stderr=subprocess.PIPE)
    error = refused.communicate()[1]
    assert refused.returncode == 1
    assert re.search(r"The node 10.77.0.\d \((one|two)\) lacks the package '\w+'. Install k", error)

    with lab.with_all_packages():
        sweep = lab.start(*command, "--refine=300")
        assert "2 trials at once, on the CPU of 2 nodes" in sweep.communicate()[0]
    assert sweep.returncode == 0

    logs = "".join(log.read_text() for log in Path("sweep").glob("trials/*/*/logs/actor-0.log"))
    assert set(re.findall(r"made on (\w+)", logs)) == {"one", "two"}
    winner = next(Path("sweep/trials").glob("002-*/seed-0"))
    assert json.loads(max((winner / "checkpoints").glob("*.json")).read_text())["rows"][1] >= 1500
    assert not list(Path("sweep").rglob(".arriving"))
    agent = krp.load(winner, env="toy_envs:Recall")
    assert agent.history.steps == 1500
    assert krp.load("sweep/best.keras", env="toy_envs:Recall").evaluate(2, actors=0).mean == 6
