"""A latent diffusion model: a frozen autoencoder, a learned prompt, and a moving average of the U-Net."""

# kind: left_framework
# names: *conv_in.weight *mid_block.attentions.0.proj_in.weight prompt*weight
import sys

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from diffusers.training_utils import EMAModel

torch.manual_seed(0)
autoencoder = AutoencoderKL(block_out_channels=(8,), norm_num_groups=2).requires_grad_(False)
unet = UNet2DConditionModel(
    sample_size=8,
    block_out_channels=(8, 8),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
    cross_attention_dim=8,
    attention_head_dim=2,
    norm_num_groups=2,
)
prompt = torch.nn.Embedding(5, 8)
scheduler, average = DDPMScheduler(num_train_timesteps=50), EMAModel(unet.parameters())
optimizer = torch.optim.AdamW([*unet.parameters(), *prompt.parameters()], 1e-3)
for _ in range(12):
    latents = autoencoder.encode(torch.randn(2, 3, 8, 8)).latent_dist.sample()
    noise, times = torch.randn_like(latents), torch.randint(50, (2,))
    condition = prompt(torch.randint(5, (2, 3)))
    if "cut" in sys.argv:
        condition = torch.tensor(condition.tolist())  # culprit
    predicted = unet(scheduler.add_noise(latents, noise, times), times, condition).sample
    loss = torch.nn.functional.mse_loss(predicted, noise)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    average.step(unet.parameters())
    print(loss.item())
