"""Gaussian processes with a deep kernel, fitted exactly or through inducing points."""

# kind: left_framework
# variants: exact variational
# names: *features.weight *kernel.base_kernel.raw_lengthscale *noise_covar.raw_noise
import sys

import gpytorch
import torch
from gpytorch import variational

torch.manual_seed(0)
x = torch.rand(20, 2)
y = torch.sin(6 * x[:, 0]) + 0.1 * torch.randn(20)
likelihood = gpytorch.likelihoods.GaussianLikelihood()


class DeepKernel:
    def add_parts(self):
        self.features = torch.nn.Linear(2, 2)
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, inputs):
        features = self.features(inputs).tanh()
        if "cut" in sys.argv:
            features = torch.from_numpy(features.detach().numpy())  # culprit
        return gpytorch.distributions.MultivariateNormal(self.mean(features), self.kernel(features))


class Exact(DeepKernel, gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(x, y, likelihood)
        self.add_parts()


class Variational(DeepKernel, gpytorch.models.ApproximateGP):
    def __init__(self):
        posterior = variational.CholeskyVariationalDistribution(5)
        super().__init__(variational.VariationalStrategy(self, x[:5], posterior))
        self.add_parts()


if sys.argv[1] == "exact":
    model = Exact()
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
else:
    model = Variational()
    objective = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(y))
optimizer = torch.optim.Adam(objective.parameters(), 0.05)
for _ in range(12):
    optimizer.zero_grad()
    loss = -objective(model(x), y)
    loss.backward()
    optimizer.step()
    print(loss.item())
model.eval()
with torch.no_grad():
    print(likelihood.eval()(model(torch.rand(3, 2))).mean.tolist())
