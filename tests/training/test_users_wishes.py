"""What the user has said takes effect, or is refused: masks, weights, hooks and optimizers."""

import functools

import keras
import numpy as np
import pytest
import toy_envs
from helpers import QUIET, SMALL, replicas, small_agent, weights_of

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.compat import keon
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.source import EnvSource

SYNC = QUIET | {"actors": 0, "mode": "sync"}

PLAIN = {"normalize_observations": False, "reward_scale": 1.0, "average_weights": False}


@pytest.mark.parametrize("way", ["observation", "info", "method"])
def test_a_mask_is_obeyed_wherever_the_env_gives_it(way):
    env = EnvSource.of(toy_envs.MaskedElsewhere(way)).make(0, limit=None, place="here")
    env.reset(0)
    for _ in range(4):
        assert np.flatnonzero(~env.masked).tolist() == [env.raw.cue]
        env.step(env.raw.cue)


def test_predict_takes_the_observations_mask():
    agent = small_agent(functools.partial(toy_envs.MaskedElsewhere, "observation"))
    batch = {"cue": np.zeros((3, 2)), "action_mask": np.eye(3)}
    assert agent.predict(batch).tolist() == [0, 1, 2]
    assert agent.predict({"cue": [0, 0], "action_mask": [0, 0, 1]}) == 2


def test_an_agent_that_was_trained_with_masks_asks_for_one_also_after_loading():
    (agent := small_agent(toy_envs.Masked)).fit(30, actors=0, **QUIET | {"run_dir": "run"})
    for each in (agent, krp.load("run"), krp.load("run/best.keras")):
        with pytest.raises(ValueError, match=r'action_mask=info\["action_mask"\]'):
            each.predict([1, 0])
        assert each.predict([1, 0], action_mask=[0, 0, 1]) == 2


def test_an_ambiguous_mask_is_refused_with_both_spellings():
    actions = DiscreteActions((2, 2), (0, 0), (2,))
    for mask in ([1, 0, 0, 1], np.array([[1, 0], [0, 1]])):
        with pytest.raises(ValueError, match=r"\(\[1, 1\], \[1, 1\]\).*\[\[1, 1, 1, 1\]\]"):
            actions.masked_by(mask)
    assert np.flatnonzero(~actions.masked_by(([1, 0], [0, 1]))).tolist() == [1]
    assert np.flatnonzero(~actions.masked_by([[1, 0, 0, 1]])).tolist() == [0, 3]


def test_starting_weights_compete_for_best():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.set_weights([np.eye(2), np.zeros(2)])
    agent = small_agent(model=model, learning_rate=5.0)
    history = agent.fit(60, actors=0, run_dir=None, verbose=0)
    assert (history.evaluations[0]["step"], history.evaluations[0]["mean"]) == (0, 5)
    assert run_of(agent).state.ranking.candidates[0].score == 5


@pytest.mark.parametrize("algorithm", [krp.DDPG, krp.TD3, krp.SAC])
def test_a_trained_actor_waits_for_its_critic(algorithm):
    def make(**settings):
        actor = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "tanh")])
        actor.set_weights([np.arctanh([[0.6, -0.6], [-0.6, 0.6]]), np.zeros(2)])
        return algorithm(toy_envs.Aim, actor=actor, seed=0, **SMALL | settings)

    assert make().config.actor_warmup_updates == 2000
    (agent := make(actor_warmup_updates=40)).fit(60, **SYNC)
    np.testing.assert_allclose(agent.predict(np.eye(2)), toy_envs.Aim.marks, rtol=1e-4)
    agent.fit(60, **SYNC)
    assert not np.allclose(agent.predict(np.eye(2)), toy_envs.Aim.marks, rtol=1e-3)


def test_sac_strays_only_a_little_from_a_trained_actor():
    actor = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "tanh")])
    actor.set_weights([np.arctanh([[0.6, -0.6], [-0.6, 0.6]]), np.zeros(2)])
    agent = krp.SAC(toy_envs.Aim, actor=actor, seed=0)
    actions = agent.predict(np.tile([1.0, 0], (500, 1)), deterministic=False)
    radius = (toy_envs.Aim.action_space.high - toy_envs.Aim.action_space.low) / 2
    np.testing.assert_allclose(actions.std(axis=0) / radius, 0.1 * (1 - 0.6**2), rtol=0.2)


@pytest.mark.parametrize("way", ["agent", "optimizer", "model", "scheduler"])
def test_a_learning_rate_that_a_callback_sets_takes_effect(way):
    optimizer, model = keras.optimizers.SGD(0.1), keras.Sequential([keras.layers.Dense(2)])
    model.compile("adam")
    owners = {"optimizer": optimizer, "model": model.optimizer}

    class Freeze(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            if episode == 10:
                owners.get(way, self.agent).learning_rate = 0.0

    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * (epoch < 10))
    agent = krp.D3QN(toy_envs.Match, model=model, optimizer=optimizer, warmup_steps=5, **PLAIN)
    first = weights_of(agent)
    agent.fit(100, callbacks=[scheduler if way == "scheduler" else Freeze()], **SYNC)
    frozen = weights_of(agent)
    agent.fit(50, **SYNC)
    assert (frozen != first).any()
    np.testing.assert_allclose(weights_of(agent), frozen, atol=1e-12)
    agent.learning_rate = 0.1
    agent.fit(50, **SYNC)
    assert not np.allclose(weights_of(agent), frozen)


def test_what_cannot_be_set_on_an_agent_is_refused():
    with pytest.raises(AttributeError, match="`gamma` on an agent would have no effect"):
        small_agent().gamma = 0.5
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 100)
    with pytest.raises(ValueError, match="follows a schedule"):
        small_agent(learning_rate=schedule).learning_rate = 0.1
    with pytest.raises(ValueError, match="`use_ema` would have no effect"):
        krp.D3QN(toy_envs.Match, optimizer=keras.optimizers.Adam(use_ema=True))


@pytest.mark.parametrize(
    ("callback", "name", "real"),
    [
        (type("C", (krp.callbacks.Callback,), {"on_step": print})(), "on_step", "on_episode_end"),
        (type("C", (krp.callbacks.Callback,), {"_on_step": id})(), "_on_step", "on_episode_end"),
        (keras.callbacks.LambdaCallback(on_train_batch_end=id), "batch_end", "on_epoch_end"),
        (keras.callbacks.ModelCheckpoint("a.keras", save_freq=9), "save_freq", "on_epoch_end"),
    ],
)
def test_a_hook_that_is_never_called_is_an_error_that_lists_the_real_ones(callback, name, real):
    with pytest.raises(ValueError, match=f"{name}`, which would never be called.*{real}"):
        small_agent().fit(10, callbacks=[callback], **QUIET)


def test_a_callbacks_own_helper_may_have_any_name():
    class Helped(krp.callbacks.Callback):
        def on_train_end(self, logs):
            self.on_good_news()

        def on_good_news(self):
            self.was_called = True

    small_agent().fit(5, actors=0, callbacks=[callback := Helped()], **QUIET)
    assert callback.was_called


def idle_model():
    """Its first layer gets no gradient, so only a decay can move it."""
    layers = [keras.layers.Dense(2, "relu", bias_initializer="ones") for _ in range(2)]
    model = keras.Sequential([keras.Input((2,)), *layers, keras.layers.Dense(2)])
    layers[1].set_weights([np.zeros((2, 2)), -np.ones(2)])
    return model


@pytest.mark.parametrize("way", ["var_names", "var_list"])
def test_adamw_leaves_out_what_the_user_excludes(way):
    layer, optimizer = (model := idle_model()).layers[0], keras.optimizers.AdamW(0.1, 1.0)
    optimizer.exclude_from_weight_decay(**{way: ["bias"] if way == "var_names" else [layer.bias]})
    kernel = layer.kernel.numpy()
    agent = krp.D3QN(toy_envs.Match, model=model, optimizer=optimizer, warmup_steps=2, **PLAIN)
    assert agent.fit(10, **SYNC).updates == 4
    np.testing.assert_allclose(agent.model.layers[0].kernel, kernel * 0.9**4, rtol=1e-5)
    assert layer.bias.numpy().tolist() == [1, 1]


@pytest.mark.parametrize("count", [1, 2])
def test_gradients_accumulate_to_their_mean(count):
    shrinking = keras.layers.Dense(2, kernel_regularizer=keras.regularizers.L1(1.0))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Rescaling(0), shrinking])
    shrinking.set_weights([np.ones((2, 2)), np.zeros(2)])
    optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=3)
    settings = PLAIN | {"warmup_steps": 2, "updates_per_step": 1, "max_grad_norm": None}
    agent = krp.D3QN(
        toy_envs.Match, model=model, optimizer=optimizer, strategy=replicas(count), **settings
    )
    for steps, weight in [(4, 1.0), (1, 0.9), (3, 0.8)]:
        agent.fit(steps, **SYNC)
        assert float(agent.model.layers[-1].kernel[0, 0]) == pytest.approx(weight)


def test_a_drop_in_class_trains_a_large_convolutional_model():
    layers = keras.layers
    parts = [layers.Conv2D(8, 3), layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(2)]
    agent, picture = keon.DQNAgent((12, 12, 1), 2), np.ones((1, 12, 12, 1), np.float32)
    agent.model = keras.Sequential([keras.Input((12, 12, 1)), *parts])
    agent.model.compile(keras.optimizers.Adam(1e-4), "mse")
    agent.memorize(picture, 0, 9.0, picture, True)
    before = agent.model(picture)[0, 0]
    agent.replay(1)
    assert agent.model.count_params() > 30_000 and before < agent.model(picture)[0, 0] < 9


@pytest.mark.parametrize("format", ["keras", "h5"])
def test_loading_runs_no_stored_code_even_with_unsafe_deserialization_enabled(format):
    from keras.src.saving.serialization_lib import SafeModeScope, in_safe_mode

    layers = [keras.Input((2,)), keras.layers.Lambda(lambda x: x, (2,))]
    keras.Sequential(layers).save(f"model.{format}")
    with SafeModeScope(None):  # Only so that other tests are spared.
        keras.config.enable_unsafe_deserialization()
        with pytest.raises(krp.RunError, match="stored code is never run"):
            krp.load(f"model.{format}")
        assert in_safe_mode() is False
