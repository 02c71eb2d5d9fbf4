"""`krp.run_parallel`, with actor processes."""

import collections
import json
import os
import queue
import random
import signal
import sys
import threading
import types
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from handwritten_agents import Matcher, table, train
from helpers import Spy, curves, run_python, weights_of, write
from toy_envs import Counting

import keras_rl_parallel as krp

LEARNS = ["remember", "replay"]


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def run(agent, loop=train, env=toy_envs.Match, **options):
    usual = {"learner_methods": LEARNS, "actors": 2, "run_dir": None, "verbose": 0}
    usual |= {"whole_episodes": False} if isinstance(agent, Matcher) else {}
    return krp.run_parallel(loop, agent, env, **usual | options)


def test_agent_learns_in_light_actors_and_the_run_has_all_its_files(capsys):
    class Telling(Matcher):
        def after_episode(self, env):
            print(json.dumps([os.getpid(), self.epsilon, "tensorflow" in sys.modules]))

    agent, spy = Telling(), Spy()
    history = run(agent, actors=3, episodes=80, run_dir="run", callbacks=[spy])
    assert np.mean(history.history["episode_return"][-10:]) > 4.5 and len(spy.episodes) == 80
    assert len(agent.memory) == history.steps and history.stop_reason == "episodes"
    assert history.updates == int(agent.model.optimizer.iterations) > history.steps - 40
    assert agent.epsilon == pytest.approx(0.98**history.updates)
    pids, epsilons, is_heavy = zip(
        *map(json.loads, capsys.readouterr().out.splitlines()), strict=True
    )
    assert len(set(pids)) == 3 and epsilons[-1] < 0.002 and not any(is_heavy)
    assert {"learner/loss", "learner/replay", "policy/epsilon", "episode/return"} <= {
        *curves("run/tensorboard")
    }
    best = keras.models.load_model("run/best.keras")
    assert best.predict(np.eye(2), verbose=0).argmax(axis=1).tolist() == [0, 1]
    assert (
        weights_of(krp.restore_best(Matcher(), "run")).tolist()
        == np.hstack([*map(np.ravel, best.get_weights())]).tolist()
    )
    with pytest.raises(krp.RunError, match="restore_best"):
        krp.load("run")


def test_sync_run_repeats_and_actors_differ_though_the_loop_seeds_everything():
    class Starts(Matcher):
        def remember(self, state, action, reward):
            self.starts.append((float(state[0]), self.draw))
            super().remember(state[:2], action, reward)

        def act(self, state):
            self.draw = self.rng.random(), np.random.random()
            return super().act(state[:2])

    def seeding(agent, env):
        np.random.seed(0), random.seed(0), env.reset(seed=0)
        train(agent, env)

    def result():
        keras.utils.set_random_seed(0)
        agent = Starts()
        agent.starts, agent.rng = [], np.random.default_rng(0)
        run(agent, seeding, "CartPole-v1", steps=120, mode="sync", seed=1)
        for column in zip(*((x, *draws) for x, draws in agent.starts), strict=True):
            assert len(set(column)) == 120
        return weights_of(agent).tolist()

    assert result() == result()


class Episodic:
    def __init__(self):
        self.model, self.states, self.episodes = table(), [], []

    def store(self, state):
        self.states.append(state)

    def learn(self):
        self.episodes.append(np.array(self.states))
        self.model.fit(np.ones((1, 2)), np.ones((1, 2)))
        self.states = []


def by_episodes(agent, env):
    while True:
        state, is_over = env.reset()[0], False
        while not is_over:
            agent.model(np.ones((1, 2)))
            agent.store(state) if state[0] % 2 else agent.states.append(state)
            state, _, is_over, _, _ = env.step(0)
        agent.model(np.ones((1, 2)))
        agent.learn()


def test_calls_of_an_agent_without_a_replay_arrive_as_whole_episodes(capsys):
    agent = Episodic()
    options = {"learner_methods": ["store", "learn"], "send_every": 1, "verbose": 2}
    run(agent, by_episodes, Counting, actors=3, episodes=60, **options)
    assert [each[:, 0].tolist() for each in agent.episodes] == [[0, 1, 2, 3, 4]] * 60
    pids = [set(each[:, 1]) for each in agent.episodes]
    assert set(map(len, pids)) == {1} and len(set.union(*pids)) > 1
    assert "each episode's calls reach the learner together" in capsys.readouterr().out


class Replaying:
    """Stores whole transitions and samples them."""

    def __init__(self):
        self.model, self.memory = table(), []

    def observe(self, state, following):
        self.memory.append((state, following))
        random.choice(self.memory)


class NStep(Replaying):
    window = []  # noqa: RUF012

    def observe(self, state, following):
        self.window.append(state)
        self.window.pop(0)
        super().observe(state, following)


class Remembering(Replaying):
    def observe(self, state, following):
        self.last_state = following
        super().observe(state, following)


class Restarting(Replaying):
    def observe(self, state, following):
        self.row += 1
        if self.row == 64:
            self.row = 0
        super().observe(state, following)


class Dropping(Replaying):
    def observe(self, state, following):
        super().observe(state, None)


class Answering(Remembering):
    def observe(self, state, following):
        super().observe(state, following)
        return len(self.memory)


@pytest.mark.filterwarnings("ignore:Nothing was learned")
@pytest.mark.parametrize(
    ("kind", "has_next_state", "is_interleaved"),
    [
        (Replaying, True, True),
        (Replaying, False, False),
        *((kind, True, False) for kind in (NStep, Remembering, Restarting, Dropping, Answering)),
    ],
)
def test_steps_are_interleaved_only_where_order_cannot_matter(kind, has_next_state, is_interleaved):
    def loop(agent, env):
        while True:
            state, _ = env.reset()
            for _ in range(5):
                following = env.step(0)[0]
                agent.observe(state, following if has_next_state else None)
                state = following

    agent, options = kind(), {"learner_methods": ["observe"], "mode": "sync", "send_every": 1}
    agent.row = 0
    run(agent, loop, Counting, episodes=12, **options)
    counts = [state[0] for state, _ in agent.memory]
    assert len(counts) >= 60 and (counts != [0, 1, 2, 3, 4] * 12) == is_interleaved


class Scaled(keras.Model):
    def __init__(self, anything):
        super().__init__()
        self.dense, self.scale = keras.layers.Dense(1, kernel_initializer="ones"), 1.0

    def call(self, x):
        return self.scale * self.dense(x)


class Ring(collections.deque):
    def add(self, item):
        self.append(item)


class Scattered:
    """Has its state in dicts, in its class, in its model and in a Keras callback."""

    outputs = []  # noqa: RUF012

    def __init__(self):
        self.model, self.board, self.ring = Scaled(object()), keras.callbacks.Callback(), Ring()
        self.episode, self.settings = {"states": [], "rewards": []}, {"epsilon": 1.0}
        self.mean, self.window, self.boards = np.zeros(1), collections.deque(maxlen=2), []

    def act(self, state):
        self.episode["states"].append(state)
        self.settings["epsilon"] *= 0.99
        self.mean += 1
        self.window.append(float(state[1]))
        assert set(self.window) == {os.getpid()}
        return float(self.model(np.ones((1, 1)))[0, 0])

    def store(self, output, reward):
        self.outputs.append(output)
        self.episode["rewards"].append(reward)

    def learn(self):
        assert [*map(len, self.episode.values())] == [5, 5] and len(set(self.window)) == 1
        for each in self.episode.values():
            each.clear()
        self.boards.append(self.board.step)
        self.model.scale *= 0.9


@pytest.mark.filterwarnings("ignore:Nothing was learned")
def test_state_in_unusual_places_is_shared_and_resumed():
    def loop(agent, env):
        for episode in range(1000):
            agent.board.step, (state, _) = episode, env.reset()
            for _ in range(5):
                output = agent.act(state)
                state, reward, *_ = env.step(0)
                agent.store(output, reward)
            agent.ring.add(episode)
            agent.learn()

    options = {"learner_methods": ["store", "learn", "ring.add"], "run_dir": "run", "resume": True}
    first, second = Scattered(), Scattered()
    with pytest.warns(UserWarning, match=r"\(Scaled\), so Keras may not load best.keras"):
        assert not run(first, loop, Counting, episodes=60, **options).restarts
    outputs, Scattered.outputs = Scattered.outputs, []
    assert outputs[0] == 1 and outputs[-1] < 0.05 and first.boards == [*first.ring]
    assert first.settings["epsilon"] < 0.99**290 and first.mean > 50 and max(first.boards) > 10
    run(second, loop, Counting, episodes=60, **options)
    assert (second.outputs, second.settings, second.ring) == (outputs, first.settings, first.ring)
    assert (second.model.scale, second.mean) == (first.model.scale, first.mean)
    assert krp.restore_best(Scattered(), "run").model.get_weights()[0] == 1


def test_learner_method_that_reads_the_envs_state_is_refused():
    class Peeking(Matcher):
        def replay(self):
            return self.env.steps

    (agent := Peeking()).env = Counting()
    with pytest.raises(ValueError, match=r"uses `env.steps`.*pass it to the method"):
        run(agent, env=agent.env, steps=5)


def test_schedules_follow_all_actors_and_other_attributes_stay_each_actors_own():
    class Own(Matcher):
        def act(self, state):
            self.total_steps += 1
            self.episode_steps += 1
            self.noise.sigma *= 0.99
            if self.temperature > 0.5:
                self.temperature *= 0.9
            self.last_state = state
            return 0

        def remember(self, state, action, reward):
            assert (self.last_state == state).all() and self.episode_steps == state[0] + 1
            self.seen.append(self.total_steps)
            super().remember(state / 1e6, action, reward)

        def after_episode(self, env):
            self.episode_steps = 0

    agent = Own()
    agent.total_steps, agent.episode_steps, agent.seen = 0, 0, []
    agent.noise, agent.temperature = types.SimpleNamespace(sigma=1.0), 1.0
    run(agent, env=Counting, actors=3, steps=900, send_every=4, mode="sync")
    assert agent.total_steps == 900
    assert 0.99**903.5 < agent.noise.sigma < 0.99**899.5  # Each may have chosen one more action.
    assert 0.45 <= agent.temperature <= 0.5
    assert agent.episode_steps == 0 and agent.last_state[0] == 4  # As a single loop leaves them.
    assert agent.seen[-700:] == [*range(201, 901)]


@pytest.mark.parametrize("during_tests", [0, 0.05])
def test_epsilon_that_a_loop_switches_off_for_its_tests_goes_on_decaying(during_tests):
    def with_tests(agent, env):
        env = gymnasium.wrappers.RecordEpisodeStatistics(env)
        for episode in range(1000):
            kept, is_test = agent.epsilon, episode % 2
            agent.epsilon = during_tests if is_test else kept
            state, _ = env.reset()
            for _ in range(5):
                env.step(0)
                if not is_test:
                    agent.remember(state, 0, 1.0)
                    agent.replay() if len(agent.memory) >= 4 else None
            agent.epsilon = kept if is_test else agent.epsilon

    agent = Matcher()
    agent.decay = 0.995
    history = run(agent, with_tests, actors=3, episodes=60, mode="sync")
    assert history.updates > 100 and agent.epsilon == pytest.approx(0.995**history.updates)


def test_agent_that_holds_its_env_and_its_loop_and_has_a_buffer_of_its_own():
    class Buffer:
        def __init__(self):
            self.states, self.size = np.zeros((100_000, 2)), 0

        def add(self, state):
            self.states[self.size] = state
            self.size += 1

        def __len__(self):
            return self.size

    class Whole:
        def __init__(self):
            self.env, self.model, self.buffer = toy_envs.OldStyle(), table(), Buffer()
            self.lock = threading.Lock()

        def learn(self):
            with self.lock:
                rows = self.buffer.states[np.random.choice(len(self.buffer), 2)]
                self.model.train_on_batch(rows, rows)

        def run(self):
            for _ in range(3):
                self.env.reset()
                is_over = False
                while not is_over:
                    _, _, is_over, _ = self.env.step(0)
                    self.buffer.add([1, 1])
                    if len(self.buffer) > 2:
                        self.learn()
            self.model.save("last.keras")

    agent, loop = Whole(), lambda agent, env: agent.run()
    options = {"episodes": 100, "max_episode_steps": 2, "learner_methods": ["learn", "buffer.add"]}
    history = run(agent, loop, agent.env, **options)
    assert (history.stop_reason, history.history["episode_length"]) == ("returned", [2] * 6)
    assert agent.buffer.states.sum() == 2 * len(agent.buffer) == 24 and history.updates
    assert (
        weights_of(agent).tolist()[:4]
        == keras.models.load_model("last.keras").get_weights()[0].ravel().tolist()
    )
    with pytest.raises(krp.EnvError, match=r"(?s)in add.*`buffer.states`.*`learner_methods`"):
        run(agent, loop, agent.env, **options | {"learner_methods": ["learn"]})


class Heads(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.value = keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)
        self.logits, self.bonus = keras.layers.Dense(2), 0.0

    def call(self, x):
        x = self.body(x)
        return self.logits(x), {"value": self.value(x)}

    def best_action(self, state):
        return int(np.argmax(self.logits(self.body(state[None])).numpy() + self.bonus))


class Taped(Matcher):
    def __init__(self):
        super().__init__()
        self.model, self.optimizer, self.seen = Heads(), keras.optimizers.Adam(0.05), []

    def act(self, state):
        self.outputs = self.model(state[None])
        return (
            self.model.best_action(state) if random.random() > self.epsilon else random.randrange(2)
        )

    def remember(self, state, action, reward):
        self.seen.append(keras.tree.map_structure(np.shape, self.outputs))
        super().remember(state, action, reward)

    def replay(self):
        states, actions, rewards = map(np.array, zip(*random.sample(self.memory, 4), strict=True))
        with tf.GradientTape() as tape:
            logits, rest = self.model(states)
            taken = tf.gather(logits, actions, batch_dims=1)
            loss = tf.reduce_mean((taken - rewards) ** 2 + rest["value"][:, 0] ** 2)
        weights = self.model.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        self.epsilon *= self.decay
        return loss


def test_unbuilt_subclassed_model_acts_and_a_new_agent_resumes_with_all_state():
    first, options = Taped(), {"run_dir": "run", "resume": True}
    history = run(first, steps=400, **options)
    assert np.mean(history.history["episode_return"][-10:]) > 4.5
    assert first.seen[0] == ((1, 2), {"value": (1, 1)})
    second = Taped()
    second.decay = 1.0
    assert run(second, steps=400, **options).steps == 400
    for part in ("model", "optimizer"):
        ours, theirs = (getattr(each, part).variables for each in (second, first))
        assert [v.numpy().tolist() for v in ours] == [v.numpy().tolist() for v in theirs]
    assert repr(second.memory) == repr(first.memory)
    resumed = run(second, steps=450, **options)
    assert (len(second.memory), second.epsilon, second.decay) == (450, first.epsilon, 1.0)
    assert resumed.updates == history.updates + 50 == int(second.optimizer.iterations)
    third = Taped()
    run(third, steps=450, **options)
    assert third.epsilon == first.epsilon


def test_actor_imports_tensorflow_when_its_code_needs_it():
    class InGraphs(Matcher):
        @tf.function
        def choose(self, state):
            return tf.argmax(self.model(state[None]) + self.shift, axis=1)[0]

        def act(self, state):
            return int(self.choose(tf.constant(state)).numpy())

    agent = InGraphs()
    double = keras.layers.Lambda(lambda x: 2 * x)
    agent.model, agent.shift = keras.Sequential([table(), double]), tf.Variable([0.0, 1e6])
    agent.model.compile("sgd", "mse")
    assert not run(agent, actors=1, steps=20).restarts
    assert {action for _, action, _ in agent.memory} == {1}


def test_run_says_what_it_cannot_store_and_refuses_an_agent_of_other_shapes():
    class Queued(Matcher):
        def remember(self, *step):
            self.waiting.put(step)
            super().remember(*step)

    agent, options = Queued(), {"run_dir": "run", "resume": True, "actors": 0}
    agent.waiting = queue.Queue()
    with pytest.warns(
        UserWarning, match="leave out `waiting`, as it takes pickle to store a Queue"
    ):
        run(agent, steps=20, **options)
    other = Matcher()
    other.model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    other.model.compile("adam", "mse")
    with pytest.raises(krp.RunError, match=r"other shapes in `model`.*\(2, 2\).*\(2, 3\)"):
        run(other, steps=40, **options)


def test_killed_actor_is_replaced_by_one_with_the_latest_attributes(capsys):
    class Fragile(Matcher):
        def after_step(self, env):
            if Path("killed").exists():
                print(self.epsilon)
            elif self.epsilon < 0.5:
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    with pytest.warns(UserWarning, match="restarted"):
        history = run(Fragile(), actors=1, episodes=20)
    assert history.restarts == 1 and history.history["episode_length"] == [5] * 20
    assert float(capsys.readouterr().out.split()[0]) < 0.5


def test_callback_changes_the_agent_and_the_env():
    class Harder(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            self.agent.decay, env.length = 1.0, 3
            self.agent.stop_training = logs["episode_length"] == 3

    class Adjustable(Counting):
        length = 5

        def step(self, action):
            state, reward, _, cut, info = super().step(action)
            return state / 1e6, reward, self.steps == self.length, cut, info

    agent, env = Matcher(), Adjustable()
    history = run(agent, env=env, actors=1, episodes=500, callbacks=[Harder()])
    assert history.stop_reason == "stop_training" and agent.decay == 1.0


def test_divergence_leaves_the_last_finite_weights():
    agent = Matcher()
    agent.model.compile(keras.optimizers.SGD(1e9), "mse")
    with pytest.raises(krp.DivergenceError):
        run(agent, actors=0, steps=200)
    assert np.isfinite(weights_of(agent)).all()


def own_env(agent, env):
    train(agent, toy_envs.Match())


def reads_the_replay(agent, env):
    env.reset(), env.step(0), agent.memory.pop()


class Stateful(Matcher):
    def act(self, state):
        self.state = state
        return 0

    def remember(self, state, action, reward):
        self.state = state + 1


@pytest.mark.parametrize(
    ("agent", "loop", "options", "error", "message"),
    [
        (Matcher, train, {"learner_methods": ["remeber"]}, ValueError, "Did you mean `remember`"),
        (Matcher, train, {"learner_methods": ["epsilon"]}, ValueError, "no method `epsilon`"),
        (Matcher, train, {"learner_methods": []}, ValueError, "Name the methods"),
        (Matcher, train, {"steps": None}, ValueError, "a budget"),
        (Matcher, train, {"eval_every": 5}, ValueError, "average return"),
        (Matcher, lambda agent: None, {}, TypeError, r"train\(agent, env\)"),
        (table, train, {}, TypeError, "holds its models"),
        (collections.UserDict, train, {"learner_methods": ["get"]}, ValueError, "no Keras model"),
        (Matcher, lambda agent, env: None, {}, krp.EnvError, "never stepped the env"),
        (Matcher, own_env, {}, krp.EnvError, "never stepped the env"),
        (Matcher, train, {"learner_methods": ["remember"]}, krp.EnvError, "`learner_methods`"),
        (Matcher, reads_the_replay, {}, krp.EnvError, "cannot use `memory`.*`pop`"),
        (Stateful, train, {}, krp.EnvError, "Both the loop and a learner method set `state`"),
    ],
)
def test_mistakes_are_named(agent, loop, options, error, message):
    with pytest.raises(error, match=message):
        run(agent(), loop, **{"steps": 500, "actors": 1} | options)


def test_loop_is_told_of_an_epsilon_that_it_computes_from_its_own_count():
    def counting(agent, env):
        for episode in range(9):
            agent.epsilon = epsilon = 0.9**episode
            train(agent, env), print(epsilon)

    with pytest.warns(UserWarning, match="Count in an attribute such as `agent.episode`"):
        run(Matcher(), counting, actors=0, steps=10)


LOOP_WITH_VARIABLES = """
    import json, sys
    import keras, numpy as np, tensorflow as tf, toy_envs
    import keras_rl_parallel as krp

    optimizer, noise = keras.optimizers.Adam(), 1

    class Agent:
        def __init__(self):
            self.model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
            self.seen = []

        def learn(self, rates):
            self.seen.append(rates)
            optimizer.apply([tf.ones(w.shape) for w in self.model.weights], self.model.weights)

    def train(agent, env):
        global noise
        epsilon = 1.0
        while True:
            env.reset()
            while not any(env.step(0)[2:4]):
                pass
            agent.learn((epsilon, noise))
            epsilon = max(1e-9, 0.99 * epsilon)
            noise *= 0.98

    agent = Agent()
    krp.run_parallel(
        train, agent, toy_envs.Match, learner_methods=["learn"], actors=3, mode="sync",
        episodes=int(sys.argv[1]), run_dir="run", resume=True, verbose=0,
    )
    print(json.dumps([agent.seen, int(optimizer.iterations), sorted(vars(agent))]))
"""


def test_rates_in_variables_follow_all_actors_and_resume_with_a_global_optimizer():
    for episodes in (60, 90):
        result = run_python(write("loop.py", LOOP_WITH_VARIABLES), episodes)
        assert result.returncode == 0, result.stderr
        seen, iterations, names = json.loads(result.stdout.splitlines()[-1])
        assert iterations == len(seen) >= episodes and names == ["model", "seen"]
        # An actor alone would have decayed each a third as often.
        decays = np.log(seen[-1]) / np.log([0.99, 0.98])
        assert (episodes - 15 <= decays).all() and (decays <= episodes + 6).all()


def test_script_keeps_its_own_classes_and_its_actors_load_no_tensorflow():
    script = """
        import collections, sys
        import keras, numpy as np, tensorflow as tf
        from keras.layers import Dense
        import keras_rl_parallel as krp

        Step = collections.namedtuple("Step", "state is_heavy")

        class Agent:
            def __init__(self):
                self.model = keras.Sequential([keras.Input((4,)), Dense(2)])
                self.steps, self.optimizer = [], tf.keras.optimizers.SGD()

            def observe(self, step):
                self.steps.append(step)
                self.learn(tf.constant(step.state[None]))

            @tf.function
            def learn(self, state):
                self.model.layers[0].bias.assign_add(state[0, :2])

        def train(agent, env):
            state, _ = env.reset()
            for _ in range(5):
                state, *_ = env.step(agent.model(state[None]).numpy().argmax())
                agent.observe(Step(state, "tensorflow" in sys.modules))

        agent, learn = Agent(), vars(Agent)["learn"]
        krp.run_parallel(train, agent, "CartPole-v1", learner_methods=["observe"], steps=99)
        print({(type(s) is Step, s.is_heavy) for s in agent.steps}, vars(Agent)["learn"] is learn)
    """
    done = run_python(write("script.py", script))
    assert done.stdout.splitlines()[-1:] == ["{(True, False)} True"], done.stderr
    assert "Nothing was learned" not in done.stderr
