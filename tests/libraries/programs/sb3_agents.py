"""stable-baselines3's agents, with a feature extractor of the user's own."""

# kind: stop_gradient
# variants: ppo sac dqn
# names: *features_extractor.layer.weight *features_extractor.layer.bias
import sys

import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, features_dim=8)
        self.layer = torch.nn.Linear(space.shape[0], 8)

    def forward(self, observations):
        features = self.layer(observations).tanh()
        if "cut" in sys.argv:
            features = features.detach()  # culprit
        return features


shared = {"seed": 0, "batch_size": 8, "device": "cpu"}
shared["policy_kwargs"] = {"features_extractor_class": Extractor, "net_arch": [16]}
replay = {"learning_starts": 16, "buffer_size": 200}
if sys.argv[1] == "ppo":
    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=16, n_epochs=3, **shared)
elif sys.argv[1] == "sac":
    agent = SAC("MlpPolicy", "Pendulum-v1", **replay, **shared)
else:
    agent = DQN("MlpPolicy", "CartPole-v1", train_freq=2, target_update_interval=10, **replay, **shared)
agent.learn(48)
print([parameter.sum().item() for parameter in agent.policy.parameters()])
