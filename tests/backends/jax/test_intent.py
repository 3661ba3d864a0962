"""Cuts that the script shows to be meant, each beside the same cut made by mistake."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import gradbridge
from tests.backends.jax.loops import X, assert_one_problem, watched
from tests.support import problems

pytestmark = pytest.mark.filterwarnings("error::gradbridge.GradbridgeWarning")

WRAPS = pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jit", "eager"])
IS_TRUNK, IS_HEAD = {"trunk": True, "head": False}, {"trunk": False, "head": True}
LABELS = {"trunk": "fixed", "head": "trained"}
ADAM = optax.adam(0.01)


def normal(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape)


def start():
    return {"trunk": normal(0, 3, 4), "head": normal(1, 4)}


def on_features(p):
    features = jax.lax.stop_gradient(jnp.tanh(X @ p["trunk"]))  # culprit
    return jnp.mean((features @ p["head"] - 1) ** 2)


def trainer(tx, wrap, loss=on_features, p=None, after=lambda p: p):
    """The optimizer is made and initialised before the watch."""
    p = p or start()
    state = tx.init(p)

    @wrap
    def step(p, state):
        grads = jax.grad(loss)(p)
        updates, state = tx.update(grads, state, p)
        return after(optax.apply_updates(p, updates)), state, optax.tree.norm(grads)

    def train(steps=3):
        carried = p, state
        for _ in range(steps):
            carried = step(*carried)[:2]

    return train


DECLARED = {
    "partition": optax.partition({"fixed": optax.set_to_zero(), "trained": ADAM}, LABELS),
    "clipped": optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.multi_transform({"fixed": optax.set_to_zero(), "trained": ADAM}, lambda _: LABELS),
    ),
    "rate_zero": optax.partition({"fixed": optax.sgd(0.0), "trained": ADAM}, LABELS),
    "masked_zero": optax.chain(ADAM, optax.masked(optax.set_to_zero(), IS_TRUNK)),
    "masked_optimizer": optax.masked(ADAM, IS_HEAD),
    "freeze": optax.chain(optax.freeze(IS_TRUNK), ADAM),
    "selective": optax.selective_transform(ADAM, freeze_mask=IS_TRUNK),
    "accumulated": optax.MultiSteps(optax.selective_transform(ADAM, freeze_mask=IS_TRUNK), 2),
}
UNDECLARED = {
    "plain": ADAM,
    "no_decay": optax.adamw(0.01, mask=IS_HEAD),
    "two_rates": optax.partition({"fixed": optax.sgd(1e-4), "trained": ADAM}, LABELS),
    "faster_head": optax.chain(ADAM, optax.masked(optax.scale(10.0), IS_HEAD)),
    "the_other_one": optax.chain(ADAM, optax.freeze(IS_HEAD)),
}


@WRAPS
@pytest.mark.parametrize("name", DECLARED)
def test_a_trunk_that_optax_freezes(name, wrap):
    report = watched(trainer(DECLARED[name], wrap))
    trunk = "blocked" if name == "masked_optimizer" else "frozen"  # That one only leaves it out.
    assert report.ok and (report["trunk"].status, report["head"].status) == (trunk, "ok"), report


@WRAPS
@pytest.mark.parametrize("name", UNDECLARED)
def test_the_same_cut_without_the_declaration(name, wrap):
    assert_one_problem(watched(trainer(UNDECLARED[name], wrap)), "stop_gradient", "trunk")


@WRAPS
@pytest.mark.parametrize("stop", [False, True])
def test_one_step_is_enough(wrap, stop):
    assert watched(lambda: trainer(DECLARED["partition"], wrap)(1), steps=1, stop=stop).ok
    assert_one_problem(watched(lambda: trainer(ADAM, wrap)(1), steps=1, stop=stop), "stop_gradient", "trunk")


def test_the_update_may_be_a_jitted_function_of_its_own_on_a_larger_tree():
    tx = optax.selective_transform(ADAM, freeze_mask={"params": IS_TRUNK})
    gradients, update = jax.jit(jax.grad(on_features)), jax.jit(tx.update)
    state = tx.init({"params": start()})
    assert watched(lambda: [update({"params": gradients(start())}, state) for _ in range(3)]).ok


@WRAPS
def test_a_model_that_optax_freezes_whole_is_told_so(wrap):
    tx = optax.selective_transform(ADAM, freeze_mask=True)
    report = watched(lambda: trainer(tx, wrap, lambda p: (X @ p["trunk"] @ p["head"]).sum())())
    (finding,) = problems(report)
    assert (finding.kind, finding.parameters) == ("not_trainable", ("head", "trunk"))


def test_what_a_second_optimizer_trains_is_not_frozen():
    def train():
        trainer(DECLARED["partition"], jax.jit)()
        trainer(optax.selective_transform(ADAM, freeze_mask=IS_HEAD), jax.jit)()

    assert_one_problem(watched(train), "stop_gradient", "trunk")


def test_a_jitted_step_that_updates_only_the_head():
    step = jax.jit(lambda p: {**p, "head": p["head"] - 0.1 * jax.grad(on_features)(p)["head"]})
    report = watched(lambda: step(step(start())))
    assert report.ok and report["trunk"].status == "blocked"


@WRAPS
@pytest.mark.parametrize("trained", ["head", "trunk"])
def test_an_optimizer_of_one_part(wrap, trained):
    @wrap
    def step(p):
        grads = jax.grad(lambda p: on_features({name: p[name][name] for name in p}))(p)
        return {**p, trained: optax.apply_updates(p[trained], grads[trained])}

    report = watched(lambda: step(step({name: {name: array} for name, array in start().items()})))
    if trained == "head":
        assert report.ok and report["trunk.trunk"].status == "blocked"
    else:
        assert_one_problem(report, "stop_gradient", "trunk.trunk")


class Net(nnx.Module):
    def __init__(self):
        self.trunk, self.head = nnx.Param(normal(0, 3, 4)), nnx.Param(normal(1, 4))


@pytest.mark.parametrize("wrap", [nnx.jit, lambda step: step], ids=["jit", "eager"])
@pytest.mark.parametrize(
    "wrt", [nnx.All(nnx.Param, nnx.PathContains("head")), nnx.Param], ids=["head", "all"]
)
def test_the_filter_of_an_nnx_optimizer(wrap, wrt):
    model = Net()
    optimizer = nnx.Optimizer(model, ADAM, wrt=wrt)

    @wrap
    def step(model, optimizer):
        grads = nnx.grad(lambda m: on_features({"trunk": m.trunk[...], "head": m.head[...]}))(model)
        optimizer.update(model, grads)
        return optax.tree.norm(grads)

    report = watched(lambda: [step(model, optimizer) for _ in range(3)])
    if wrt is nnx.Param:
        assert_one_problem(report, "stop_gradient", "trunk")
    else:
        assert report.ok and report["trunk"].status == "blocked"


def network(seed):
    return {"w": normal(seed, 3, 4), "b": jnp.zeros(4), "out": normal(seed + 1, 4)}


def value(net, x):
    return jnp.tanh(x @ net["w"] + net["b"]) @ net["out"]


def temporal_difference(p):
    target = jax.lax.stop_gradient(1 + 0.9 * value(p["second"], -X))  # culprit
    return jnp.mean((value(p["first"], X) - target) ** 2)


def averaged(p):
    return {**p, "second": optax.incremental_update(p["first"], p["second"], 0.01)}


@WRAPS
@pytest.mark.parametrize(("seed", "after"), [(0, lambda p: p), (5, averaged)], ids=["copied", "averaged"])
def test_a_target_network_among_the_parameters(wrap, seed, after):
    p = {"first": network(0), "second": network(seed)}
    report = watched(trainer(ADAM, wrap, temporal_difference, p, after))
    assert report.ok and report["second.w"].status == "blocked", report


@WRAPS
def test_a_second_network_that_follows_nothing_is_cut(wrap):
    p = {"first": network(0), "second": network(5)}
    report = watched(trainer(optax.adamw(0.01, weight_decay=0.1), wrap, temporal_difference, p))
    assert_one_problem(report, "stop_gradient", "second.b", "second.out", "second.w")


def test_a_layer_that_starts_like_the_next_is_no_target_network():
    def loss(p):
        hidden = jax.lax.stop_gradient(jnp.tanh(X @ p["first"]))  # culprit
        return jnp.sum(jnp.tanh(hidden @ p["second"]) ** 2)

    p = {"first": normal(0, 3, 3), "second": normal(0, 3, 3)}
    assert_one_problem(watched(trainer(ADAM, jax.jit, loss, p)), "stop_gradient", "first")


def score(p, x):
    return jnp.tanh(x @ p["trunk"]) @ p["head"] + p["bias"]


def apart(p):
    return score(p, X + 1).mean() - score(p, X).mean()


def together(p):
    scores = score(p, jnp.concatenate([X + 1, X]))
    return scores[:4].mean() - scores[4:].mean()


def silenced(p):
    bias = 0.0 * p["bias"]  # culprit
    return score({**p, "bias": bias}, X + 1).mean()


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("loss", [apart, together, silenced])
def test_a_bias_that_cancels_out_of_the_loss(loss, shape):
    p = {**start(), "bias": jnp.zeros(shape)}
    for report in (gradbridge.diagnose(loss, p), watched(lambda: trainer(ADAM, jax.jit, loss, p)(20))):
        if loss is silenced:
            assert_one_problem(report, "zeroed", "bias")
        else:
            assert report.ok and report["bias"].status == "zero", report


@pytest.mark.parametrize("outside", [-jnp.inf, 0.0])
def test_a_flat_prior_is_no_dead_term_but_a_counted_penalty_is(outside):
    def loss(p):
        prior = jnp.where((p["head"] > -9) & (p["head"] < 9), -2.9, outside).sum()  # culprit
        return (X @ p["trunk"] @ p["head"]).sum() - prior

    kinds = {finding.kind for finding in problems(gradbridge.diagnose(loss, start()))}
    assert kinds == (set() if outside else {"dead_term"})


def test_a_threshold_that_only_masks_is_still_cut():
    def loss(p):
        is_kept = p["trunk"][0] > -9  # culprit
        return jax.nn.logsumexp(jnp.where(is_kept, p["head"], -jnp.inf))

    assert_one_problem(gradbridge.diagnose(loss, start()), "non_differentiable", "trunk")


@pytest.mark.parametrize("rejects", [True, False])
def test_a_nan_at_a_trial_point_counts_only_if_it_is_taken(rejects):
    @jax.jit
    def search(p, rate):
        def attempt(carried):
            slope = jax.grad(lambda p: jnp.sqrt(p["w"]).sum())({"w": p["w"] - rate})["w"]
            return True, {"w": p["w"] + 0.01 * (jnp.nan_to_num(slope) if rejects else slope)}

        return jax.lax.while_loop(lambda carried: ~carried[0], attempt, (False, p))[1]

    def train():
        p = {"w": jnp.ones(2)}
        for index in range(9):
            p = search(p, 9.0 * (index > 1))

    assert watched(train).ok == rejects
