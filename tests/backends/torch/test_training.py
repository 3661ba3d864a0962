import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import gradbridge
from gradbridge.testing import assert_gradients_flow

X = torch.linspace(-1, 1, 8).reshape(4, 2)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))


def loss(model):
    return (model(X) - 1).square().mean()


def test_the_result_survives_a_tree_map_and_gives_a_tree():
    model, shift = network(), torch.zeros((), requires_grad=True)
    model[0].bias.requires_grad_(False)
    params = {"net": model, "rest": (shift, torch.ones(1))}
    grads = gradbridge.value_and_grad(lambda p: loss(p["net"]) + 3 * p["rest"][0], params)[1]
    doubled = tree_map(torch.add, grads, grads)
    assert doubled.pairs()[-1][1] is shift and doubled.tree()["rest"] == (6, None)
    assert list(doubled.tree()["net"]) == ["0.weight", "2.weight", "2.bias"]
    assert gradbridge.global_norm(doubled.pairs()) == 2 * gradbridge.global_norm(grads)


def test_second_order():
    def slope(w):
        return gradbridge.value_and_grad(lambda w: w**3, w, create_graph=True)[1].tree()

    value, grads = gradbridge.value_and_grad(slope, torch.tensor(2.0, requires_grad=True))
    assert value == 12 and grads.tree() == 12 and not grads.tree().requires_grad


def test_a_dead_unit_is_traced_once_and_a_cut_that_takes_its_place_is_found():
    params, calls = {"w": torch.full((2,), -1.2, requires_grad=True)}, []

    def dead_then_cut(params, step):
        calls.append(step)
        return (params["w"].round() if step >= 4 else params["w"]).relu().prod().cosh()

    for step in range(4):
        gradbridge.value_and_grad(dead_then_cut, params, step)
    assert calls == [0, 0, 1, 2, 3]
    with pytest.raises(gradbridge.GradientError, match="non_differentiable"):
        gradbridge.value_and_grad(dead_then_cut, params, 4)


def test_mixed_precision_takes_the_step_of_the_native_recipe():
    def trained(backward):
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=256.0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        value = backward(torch.autocast("cpu", torch.float16)(loss), model, scaler)
        scaler.step(optimizer)
        return value, list(model.parameters())

    def native(loss, model, scaler):
        scaler.scale(value := loss(model)).backward()
        return value

    def ours(loss, model, scaler):
        value, grads = gradbridge.value_and_grad(loss, model, scale=scaler.scale)
        for gradient, parameter in grads.pairs():
            parameter.grad = gradient
        return value

    torch.testing.assert_close(trained(ours), trained(native), rtol=0, atol=0)


def test_require_fails_for_a_layer_that_was_frozen_by_accident():
    model = network()
    nn.init.zeros_(model[2].weight)
    assert_gradients_flow(loss, model, require="*", verify=True)
    model[0].requires_grad_(False)
    assert_gradients_flow(loss, model, require="2.*")
    assert_gradients_flow(loss, model, require="*", ignore=iter(["0.*"]))
    with pytest.raises(AssertionError, match=r"0\.weight is required to train, but is frozen"):
        assert_gradients_flow(loss, model, require=["2.*", "0.*"])
    with pytest.raises(AssertionError, match=r"'head\.\*' is required, but matches no name"):
        assert_gradients_flow(loss, model, require="head.*")
    optimizer = torch.optim.SGD([model[2].bias])
    assert_gradients_flow(loss, model, optimizer=optimizer, allow="not_in_optimizer")
    with pytest.raises(AssertionError, match="but is in no optimizer"):
        assert_gradients_flow(loss, model, optimizer=optimizer, allow="not_in_optimizer", require="2.*")


def test_a_dtype_that_cannot_be_densified():
    sparse = torch.sparse_coo_tensor([[0, 0]], torch.ones(2).to(torch.float8_e4m3fn), (2,))
    with pytest.raises(gradbridge.DensifyError, match=r"'w'.*float8"):
        gradbridge.densify({"w": sparse})
