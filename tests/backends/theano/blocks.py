"""The building blocks of whichever library is installed, for the conformance kit and the random programs."""

import numpy as np
import scipy.sparse

from gradbridge.testing import Blocks
from tests.backends.theano.helpers import Double, DoubleWithRule
from tests.backends.theano.installed import NAME, gradient, library, stream, tt

_UNREWRITTEN = library.Mode("py", None)


def gradients(loss, params):
    symbolic = library.grad(loss(params), list(params.values()), disconnected_inputs="ignore")
    return dict(zip(params, library.function([], symbolic, mode=_UNREWRITTEN)(), strict=True))


def stored(x):
    store = library.shared(np.ones(3, np.float32))
    store.default_update = 1 * x
    return store


def stateful():
    weight, count = library.shared(np.ones(3, np.float32)), library.shared(np.zeros(3, np.float32))
    count.default_update = count + 1
    noise = stream()

    def loss(params):
        count.set_value(count.get_value() + count.eval() + 1)
        return tt.sum(params["weight"] * (1 + count) * noise.normal(size=(3,)))

    return {"weight": weight}, loss, lambda: [*count.get_value(), len(noise.state_updates)]


def sparse_rows(indices, rows, shape):
    coordinates = np.repeat(indices, shape[1]), np.tile(np.arange(shape[1]), len(indices))
    return scipy.sparse.coo_matrix((rows.ravel(), coordinates), shape)


BLOCKS = Blocks(
    backend=NAME,
    parameter=library.shared,
    value=lambda parameter: parameter.get_value(),
    sum=tt.sum,
    tanh=tt.tanh,
    gradients=gradients,
    cuts={
        "stop_gradient": lambda x: gradient.disconnected_grad(x),
        "non_differentiable": lambda x: tt.floor(x),
        "left_framework": lambda x: tt.constant(x.eval() if NAME == "theano" else x.eval(mode=_UNREWRITTEN)),
        "state_write": stored,
        "no_gradient_rule": lambda x: Double()(x),
    },
    relu=lambda x: tt.maximum(x, 0),
    sqrt=lambda x: tt.sqrt(x),
    log=lambda x: tt.log(x),
    failing=lambda x: DoubleWithRule(lambda x, cotangent: cotangent.sum())(x),
    frozen_parameter=tt.constant,
    integer_parameter=library.shared,
    stateful=stateful,
    sparse_rows=sparse_rows,
    trains=True,
)
