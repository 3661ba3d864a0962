"""Feature extraction with a frozen base under plain fit."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
base = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "tanh")], name="base")
base.trainable = False
model = keras.Sequential([keras.Input((4,)), base, keras.layers.Dense(1)])
model.compile("adam", "mse")
print(model.fit(np.random.randn(64, 4), np.random.randn(64, 1), batch_size=4, verbose=0).history)
