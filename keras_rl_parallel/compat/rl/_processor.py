"""What stands between an agent and its env."""

from typing import Any


class Processor:
    """Changes nothing until you override its methods."""

    @property
    def metrics(self) -> list[float]:
        return []

    @property
    def metrics_names(self) -> list[str]:
        return []

    def process_step(
        self, observation: Any, reward: Any, done: Any, info: Any
    ) -> tuple[Any, Any, Any, Any]:
        observation = self.process_observation(observation)
        return observation, self.process_reward(reward), done, self.process_info(info)

    def process_observation(self, observation: Any) -> Any:
        return observation

    def process_reward(self, reward: Any) -> Any:
        return reward

    def process_info(self, info: Any) -> Any:
        return info

    def process_action(self, action: Any) -> Any:
        """For the env. The memory keeps the action as it was."""
        return action

    def process_state_batch(self, batch: Any) -> Any:
        """Called before every call of a model. batch: [batch, window, *observation]."""
        return batch
