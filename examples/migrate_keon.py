"""A loop of one's own around keon's agent, on Gymnasium's CartPole.

python examples/migrate_keon.py [EPISODES]
"""

import sys

import gymnasium

from keras_rl_parallel.compat.keon import DQNAgent

BATCH_SIZE = 32

env = gymnasium.make("CartPole-v1")
agent = DQNAgent(env.observation_space.shape[0], env.action_space.n)
for episode in range(int(sys.argv[1]) if sys.argv[1:] else 100):
    state, steps, is_over = env.reset()[0][None], 0, False
    while not is_over:
        action = agent.act(state)
        observation, reward, has_fallen, is_cut, _ = env.step(action)
        agent.memorize(state, action, -10 if has_fallen else reward, observation[None], has_fallen)
        state, steps, is_over = observation[None], steps + 1, has_fallen or is_cut
        if len(agent.memory) > BATCH_SIZE:
            agent.replay(BATCH_SIZE)
    print(f"episode {episode}: {steps} steps, epsilon {agent.epsilon:.2}")
agent.save("cartpole-dqn.h5")
