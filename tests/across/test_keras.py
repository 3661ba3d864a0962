"""A Keras 3 model gets the same names and verdicts on each of its backends."""

import json

import pytest

from tests.support import python

pytestmark = pytest.mark.slow

PROGRAM = """
import json, keras, numpy as np, gradbridge
from keras import layers, ops

class Net(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.chooser, self.side = layers.Dense(3, name="chooser"), layers.Dense(1, name="side")
        self.norm, self.head = layers.BatchNormalization(name="norm"), layers.Dense(1, name="head")

    def call(self, x, training=False):
        self.side(x)
        choice = ops.argmax(self.chooser(x), -1)
        return self.head(self.norm(x, training=training) + ops.one_hot(choice, 3))

keras.utils.set_random_seed(0)
model, x = Net(), np.random.rand(8, 3).astype("float32")
model(x)
before = model.get_weights()
loss = lambda model, x: ops.mean((model(x, training=True) - 1) ** 2)
# An optimizer that is not built yet takes whatever it is given, so nothing is missing from it.
report = gradbridge.diagnose(loss, model, x, optimizer=(optimizer := keras.optimizers.SGD()))
assert "not_in_optimizer" not in [finding.kind for finding in report.findings]
optimizer.build([*model.norm.trainable_weights, model.head.kernel])
findings = gradbridge.diagnose(loss, model, x, optimizer=optimizer).findings
assert [f.parameters for f in findings if f.kind == "not_in_optimizer"] == [("net/head/bias",)]
assert all(map(np.array_equal, before, model.get_weights()))
causes = {verdict.name: verdict.cause for verdict in report.parameters}
print(json.dumps([report.backend, causes, report.findings[0].location.source]))
"""


@pytest.mark.parametrize("engine", ["tensorflow", "jax", "torch"])
def test_names_and_verdicts(engine, tmp_path):
    (tmp_path / "net.py").write_text(PROGRAM)
    done = python(tmp_path / "net.py", env={"KERAS_BACKEND": engine})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [
        engine,
        {
            **dict.fromkeys(["net/chooser/kernel", "net/chooser/bias"], "non_differentiable"),
            **dict.fromkeys(["net/side/kernel", "net/side/bias"], "discarded"),
            **dict.fromkeys(["net/norm/moving_mean", "net/norm/moving_variance"], "not_trainable"),
            **dict.fromkeys(["net/norm/gamma", "net/norm/beta", "net/head/kernel", "net/head/bias"]),
        },
        "choice = ops.argmax(self.chooser(x), -1)",
    ]
