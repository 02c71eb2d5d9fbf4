import collections
import json
import linecache
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import Spy, run_python, weights_of, write
from legacy_users import Connected, Fragile, Freezing, Mistaken, Signals, Typical, Watched

import keras_rl_parallel as krp
from keras_rl_parallel.compat.pylessons import DQNAgent


def small(kind=Typical, episodes=12, env="Signals-v0"):
    keras.utils.set_random_seed(0)
    agent = kind(env)
    inputs = keras.Input((agent.state_size,))
    agent.model = keras.Sequential([inputs, keras.layers.Dense(2)])
    agent.model.compile(keras.optimizers.Adam(0.02), "mse")
    agent.EPISODES, agent.batch_size, agent.gamma, agent.epsilon_decay = episodes, 8, 0.1, 0.02
    return agent


def test_overridden_run_trains_in_every_actor_and_the_parent_holds_the_result():
    agent, spy = small(Watched, episodes=91), Spy()
    agent.note = "instance"
    history = agent.run_parallel(actors=3, run_dir="run", callbacks=[spy], verbose=0)
    assert agent.episodes == list(range(91)) and np.mean(agent.scores[-20:]) > 4.5
    assert history.history["episode_return"] == agent.scores
    assert (history.steps, history.stop_reason) == (455, "episodes")
    assert 455 - 8 - 3 <= history.updates <= 455 - 7
    assert collections.Counter(history.history["actor"]) == {0: 31, 1: 30, 2: 30}
    assert len({episode["info"]["pid"] for episode in spy.episodes}) == 3

    logs = [[*map(json.loads, log.read_text().splitlines())] for log in Path().glob("*.log")]
    assert sorted(tuple(log[0][:3]) for log in logs) == [
        (n, "instance", False) for n in (30, 30, 31)
    ]
    # By its own 150 steps an actor would still be at 0.06.
    assert min(log[-1][3] for log in logs) < 0.0102
    assert weights_of(krp.load("final.h5")).tolist() == weights_of(agent).tolist()
    assert agent.target_model.get_weights()[0] == pytest.approx(
        agent.model.get_weights()[0], abs=0.1
    )
    assert len(agent.memory) == 455 and Path("DDQN_Signals-v0_Dueling_Greedy.png").is_file()
    assert json.loads(Path("run/best/index.json").read_text())[0]["monitor"] == "average_return"
    assert krp.load("run").history.steps == 455 and any(Path("run/tensorboard").iterdir())
    assert "episode: 0/31" in Path("run/logs/actor-0.log").read_text()

    agent.load("run/best.keras")
    agent.EPISODES = 2
    agent.run()
    assert len(agent.scores) == 93


class Cadenced(Typical):
    """Three updates in all, with a save and a target update after the second."""

    def run(self):
        for e in range(self.EPISODES):
            self.env.reset()
            self.remember(np.eye(24)[:1], 0, 8.0, np.eye(24)[1:2], True)
            self.PlotModel(0, e)
        self.replay(), self.replay()
        self.update_target_model()
        self.save("second.h5")
        self.replay()
        self.model.save_weights("third.h5")


def test_updates_targets_and_saves_keep_their_order():
    agent = small(Cadenced, episodes=1)
    agent.model = keras.Sequential(
        [keras.Input((24,)), keras.layers.Dense(2, None, False, "zeros")]
    )
    agent.model.compile(keras.optimizers.SGD(0.5), "mse")
    agent.batch_size = 1
    assert agent.run_parallel(actors=0, run_dir=None, verbose=0).updates == 3
    assert weights_of(krp.load("second.h5"))[0] == agent.target_model.get_weights()[0][0, 0] == 6
    assert weights_of(agent)[0] == 7
    agent.load("second.h5")
    agent.load("third.h5")
    assert weights_of(agent)[0] == 7


def test_restarted_actors_play_what_is_left_of_their_shares():
    agent = small(Fragile, episodes=10)
    with pytest.warns(UserWarning, match=r"(?s)in after_step.*The simulator went away"):
        history = agent.run_parallel(actors=2, run_dir=None, verbose=0)
    assert history.restarts >= 2 and agent.episodes == list(range(10))
    assert history.history["episode_length"] == [5] * 10 and Path("final.h5").is_file()


def test_actor_whose_loop_hangs_is_replaced():
    agent = small(Freezing, episodes=3)
    with pytest.warns(UserWarning, match="(?s)hung.*in after_step"):
        history = agent.run_parallel(actors=1, step_timeout=1, run_dir=None, verbose=0)
    assert history.restarts >= 1 and agent.episodes == [0, 1, 2]


def test_exception_in_run_ends_it_with_the_users_traceback():
    with pytest.raises(
        krp.EnvError, match=r"(?s)in run.*return 1 / \(step - 3\).*ZeroDivision"
    ) as e:
        small(Mistaken).run_parallel(actors=1, run_dir=None, verbose=0)
    assert "keras_rl_parallel/" not in str(e.value)


def test_stopped_run_resumes_with_its_scores_epsilon_and_memory():
    class Stop(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            if episode == 7:
                raise KeyboardInterrupt

    def fresh():
        agent = small(episodes=20)
        agent.epsilon_greedy, agent.USE_PER = False, True
        return agent

    first, options = fresh(), {"run_dir": "run", "resume": True, "verbose": 0, "send_every": 1}
    with pytest.raises(KeyboardInterrupt):
        first.run_parallel(actors=0, callbacks=[Stop()], **options)
    second = fresh()
    history = second.run_parallel(actors=2, **options)
    assert second.scores[:8] == first.scores and second.episodes == list(range(20))
    assert len(second.MEMORY) == history.steps == 100
    assert 0.98**106 < second.epsilon < 0.98**94  # Steps that are under way count too.
    third = fresh()
    third.run_parallel(actors=2, **options)
    assert third.scores == second.scores
    assert weights_of(third).tolist() == weights_of(second).tolist()


def test_attribute_that_cannot_be_copied_is_made_again_and_overrides_reach_the_parent():
    agent = small(Connected, episodes=4, env=Signals(length=3))
    with pytest.warns(UserWarning, match="`lock`.*constructor again"):
        history = agent.run_parallel(actors=2, run_dir=None, verbose=0)
    assert agent.plotted == [0, 1, 2, 3] and (history.steps, history.restarts) == (12, 0)


def test_stock_run_repeats_in_sync_mode_and_actors_play_different_episodes():
    def train():
        agent = small(DQNAgent, episodes=6, env="CartPole-v1")
        history = agent.run_parallel(actors=2, mode="sync", run_dir=None, verbose=0)
        assert history.history["episode_length"] == agent.scores
        starts = {agent.memory[int(i)][0].tobytes() for i in range(len(agent.memory))}
        assert len(starts) == history.steps
        return weights_of(agent).tolist()

    assert train() == train()


def test_run_that_returns_early_ends_its_actor():
    agent = DQNAgent()
    agent.env._max_episode_steps = 5
    with pytest.warns(UserWarning, match="Nothing was learned"):
        history = agent.run_parallel(actors=2, run_dir=None, verbose=0)
    assert (history.stop_reason, agent.scores) == ("returned", [5, 5])
    assert Path("cartpole-dqn.h5").is_file()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"actor": 2}, TypeError, "Did you mean `actors`"),
        ({"actors": -1}, ValueError, "from 0 to 4,096"),
        ({"eval_every": 100}, ValueError, "average return"),
        ({"envs_per_actor": 4}, ValueError, "one env"),
    ],
)
def test_bad_arguments_start_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        Typical("Signals-v0").run_parallel(**arguments)
    assert not Path("runs").exists()


def test_changes_to_the_env_and_other_names_for_it_reach_actors():
    class Aliased(Typical):
        def after_step(self, episode, step):
            assert self.game.steps == (step - 1) % 7 + 1

    agent = small(Aliased, episodes=2)
    agent.game = agent.env.env
    agent.game.length = 7
    history = agent.run_parallel(actors=0, run_dir=None, verbose=0)
    assert (history.history["episode_length"], history.restarts) == ([7, 7], 0)


def test_bug_at_each_episodes_end_is_raised_with_its_line_from_a_cell():
    cell = "class Typo(Typical):\n  def update_target_model(self):\n    self.mispelt()\n"
    linecache.cache["<cell 1>"] = (0, None, cell.splitlines(True), "<cell 1>")
    exec(compile(cell, "<cell 1>", "exec"), names := {"Typical": Typical, "__name__": "__main__"})
    with pytest.raises(krp.EnvError, match=r'"<cell 1>", line 3.*\n +self.mispelt'):
        small(names["Typo"], episodes=100).run_parallel(actors=1, run_dir=None, verbose=0)


def test_run_that_is_cut_short_says_that_its_last_save_was_skipped():
    with pytest.warns(UserWarning, match="save it yourself"):
        assert small().run_parallel(steps=22, actors=0, run_dir=None, verbose=0).steps == 22


def test_env_registered_with_the_old_gym_package_trains_here_and_in_actors():
    script = """
        import gym, legacy_users
        class Old(legacy_users.Signals, gym.Env):
            observation_space = gym.spaces.Box(-9, 9, (24,))
            action_space = gym.spaces.Discrete(2)
        gym.register("Old-v0", "__main__:Old", max_episode_steps=9, kwargs={"length": 7})
        class Mine(legacy_users.Typical):
            pass
        agent = Mine("Old-v0")
        agent.EPISODES = 6
        agent.run()
        history = agent.run_parallel(actors=2, verbose=0)
        print(len(agent.scores), history.steps, history.restarts)
    """
    done = run_python(write("script.py", script))
    assert done.stdout.splitlines()[-1:] == ["12 42 0"], done.stderr


class OwnDecay(Typical):
    def remember(self, *transition):
        self.memory.append(transition)
        self.epsilon *= 0.99

    def act(self, state, decay_step):
        return np.random.randint(2), self.epsilon

    def after_step(self, episode, step):
        if episode == self.EPISODES - 1 and step % 5 == 0:
            self.save(f"last-{np.random.random()}.h5")
            print("my own line")
        if step == 5:
            self.save(f"first-{np.random.random()}.h5")


def test_own_decay_follows_all_actors_and_the_console_and_the_last_save_are_as_in_one_loop(capsys):
    agent = small(OwnDecay, episodes=40)
    agent.run_parallel(actors=4, run_dir=None)
    assert agent.epsilon == pytest.approx(0.99**200)
    assert [len([*Path().glob(f"{name}-*.h5")]) for name in ("first", "last")] == [4, 1]
    shown = capsys.readouterr().out
    assert shown.count("my own line") == 4 and shown.count("episode: ") == 40
    assert "Bottleneck" in shown and "`updates_per_step`" not in shown and "`hidden`" not in shown
