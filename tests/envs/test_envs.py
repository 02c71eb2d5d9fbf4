import functools
import pickle

import gymnasium
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from helpers import write

import keras_rl_parallel as krp
from keras_rl_parallel.envs.source import EnvSource

ENV_FILE = """
    import gymnasium, toy_envs

    class Mine(toy_envs.Toy):
        pass

    def make(index):
        return Mine(length=index)

    gymnasium.register("{id}", Mine, max_episode_steps=3)
"""


def make(env, index=0, limit=None):
    return EnvSource.of(env).make(index, limit=limit, place="actor 3")


def play(env):
    """An episode's length, and whether it was terminated and truncated."""
    env.reset(0)
    while not any(ends := env.step(0)[2:4]):
        pass
    return env.episode_length, *ends


@pytest.mark.parametrize(
    "env",
    [toy_envs.Toy, toy_envs.Toy(), lambda: toy_envs.Toy(), "toy_envs:Toy"],
    ids=["class", "instance", "function", "module"],
)
def test_each_form_makes_an_env_also_after_travelling(env):
    travelled = pickle.loads(pickle.dumps(EnvSource.of(env).portable()))
    copies = [travelled.make(0, limit=None, place="") for _ in range(2)]
    assert copies[0].raw is not copies[1].raw
    assert play(make(env)) == play(copies[0]) == (5, True, False)


def test_id_brings_its_time_limit_and_may_leave_out_the_version():
    assert make("CartPole-v0").limit == 200
    assert make("CartPole").limit == 500


def test_module_that_registers_an_id(tmp_path, monkeypatch):
    write("registers_env.py", ENV_FILE.format(id="FromModule-v0"))
    monkeypatch.syspath_prepend(tmp_path)
    assert play(make("registers_env:FromModule-v0")) == (3, False, True)


@pytest.mark.parametrize(
    ("name", "encoding", "newline"),
    [("my envs/größe: 1.py", "utf-8-sig", "\r\n"), ("random.py", "utf-8", "\n")],
)
def test_file_as_users_name_and_save_it(name, encoding, newline, monkeypatch):
    path = write(name, ENV_FILE.format(id=f"FromFile{len(name)}-v0"))
    path.write_text(path.read_text(), encoding=encoding, newline=newline)
    source = EnvSource.of(f"{name}:make")
    monkeypatch.chdir("/")
    assert play(source.make(2, limit=None, place="")) == (2, True, False)


@pytest.mark.parametrize("limit", [2, 7])
def test_max_episode_steps_replaces_the_envs_limit_and_puts_it_back(limit):
    instance = gymnasium.wrappers.TimeLimit(toy_envs.Endless(), 4)
    env = make(instance, limit=limit)
    assert play(env) == (limit, False, True)
    env.close()
    assert play(make(instance)) == (4, False, True)


def test_old_api_is_seeded_and_its_time_limit_is_a_cut():
    gymnasium.register("OldStyle-v0", toy_envs.OldStyle, max_episode_steps=9)
    env = make("OldStyle-v0")
    assert play(env) == (3, False, True)
    assert env.raw.seeded_with == 0


def test_old_api_done_is_terminal_otherwise():
    env = make(toy_envs.Faulty(lambda env: (env.observe(), 1, True, {}), at=2))
    assert play(env) == (2, True, False)


@pytest.mark.parametrize(
    ("observation", "reward"),
    [
        ([1, 2], 3),
        ((1.0, 2.0), np.float32(3)),
        (np.array([[1.0, 2.0]]), np.array([3.0])),
        (np.array([1, 2], np.int8), np.array(3)),
    ],
)
def test_ordinary_variants_read_like_the_clean_result(observation, reward):
    env = make(toy_envs.Faulty(lambda _: [observation, reward, np.False_, 0, None], at=1))
    env.reset()
    seen, *rest = env.step(0)
    assert (seen.tolist(), seen.dtype, rest) == ([1, 2], np.float32, [3.0, False, False, None])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.float32([0, np.nan]), 0.0, False, False, {}), r"holds nan at element \[1\]"),
        (([-np.inf, 0], 0.0, False, False, {}), r"holds -inf at element \[0\]"),
        (([1e300, 0], 0.0, False, False, {}), r"holds 1e\+300 .* not a finite float32"),
        (([0, 0], np.nan, False, False, {}), "reward is nan"),
        (([0, 0], 1e300, False, False, {}), "reward is 1e"),
        (([0, 0], None, False, False, {}), "reward is None"),
        (([0, 0], [1, 2], False, False, {}), r"reward is \[1, 2\]"),
        ((0.5, 0.0, False, False, {}), r"has shape \(\), but its space has shape \(2,\)"),
        ((None, 0.0, False, False, {}), "not an array of numbers: None"),
        (([0, 0], 0.0, False), "expected `step` to return"),
        (None, "expected `step` to return"),
    ],
)
def test_broken_result_names_the_actor_the_step_and_the_fault(result, message):
    env = make(toy_envs.Faulty(lambda _: result, at=2))
    with pytest.raises(krp.EnvError, match=f"actor 3 failed at its step 2 .*{message}"):
        play(env)


def with_spaces(observation=toy_envs.Toy.observation_space, action=toy_envs.Toy.action_space):
    env = toy_envs.Toy()
    env.observation_space, env.action_space = observation, action
    return env


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Discrete(3, start=1), 0, r"outside Discrete\(3, start=1\)"),
        (spaces.Box(0, 255, (1,), np.uint8), [300], "holds 300 .* uint8"),
        (spaces.Box(0, 255, (1,), np.uint8), [np.nan], "holds nan"),
    ],
)
def test_value_that_storage_would_change_is_refused(space, value, message):
    env = with_spaces(observation=space)
    env.observe = lambda: value
    with pytest.raises(krp.EnvError, match=message):
        make(env).reset()


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        ("CartPol-v1", ValueError, "Unknown env.*Did you mean: `CartPole`"),
        ("CartPole-v9", ValueError, "Unknown env.*v1"),
        ("", ValueError, "Unknown env"),
        ("no_such_module:Env-v0", ValueError, "module 'no_such_module' was not found"),
        ("missing.py:Env", ValueError, "file does not exist"),
        ("missing.py", ValueError, "as in 'missing.py:MyEnv'"),
        ("toy_envs:Mach", ValueError, "Did you mean 'Match'"),
        (42, TypeError, "Expected `env`"),
        (lambda: None, TypeError, "to make an env"),
        (toy_envs.Sleepy, krp.EnvError, "missing 1 required positional argument: 'seconds'"),
        ("Pendulum-v1", ValueError, "cannot take the actions Box.*krp.SAC"),
        (with_spaces(observation=spaces.Text(5)), ValueError, "fixed size.*Text.*padded array"),
        (with_spaces(action=None), ValueError, "no `action_space`"),
        (type("VecEnv", (toy_envs.Toy,), {}), ValueError, "of another library.*one of its envs"),
    ],
)
def test_unusable_env_is_refused_with_the_fix(env, error, message):
    with pytest.raises(error, match=message):
        krp.D3QN(env)


def test_file_that_fails_to_import_shows_only_the_users_frames():
    write("broken.py", "import a_missing_dependency\n")
    with pytest.raises(krp.EnvError, match=r'broken\.py", line 1') as caught:
        krp.D3QN("broken.py:Env")
    assert "keras_rl_parallel" not in str(caught.value)


def test_copies_of_a_registered_env_get_their_own_arguments():
    gymnasium.register("WithList-v0", toy_envs.Toy, kwargs={"length": [1]})
    first, second = make("WithList-v0"), make("WithList-v0")
    assert first.raw.length == second.raw.length and first.raw.length is not second.raw.length


def test_env_that_a_factory_only_hands_on_is_not_closed():
    env = toy_envs.Exclusive("lock")
    wrap = gymnasium.Wrapper
    for factory in (lambda: env, lambda: wrap(env), lambda e=env: e, functools.partial(wrap, env)):
        krp.D3QN(factory)
        assert env.lock.exists()


@pytest.mark.parametrize(("high", "is_image"), [(1, False), (255, True)])
def test_only_full_range_bytes_are_scaled_as_an_image(high, is_image):
    model = krp.D3QN(with_spaces(spaces.Box(0, high, (6, 6, 3), np.uint8))).model
    assert any(type(layer).__name__ == "Rescaling" for layer in model.layers) == is_image
