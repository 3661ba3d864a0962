"""Each kind of fault, and its healthy look-alikes, in eager code and under tf.function."""

import copy
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import gradbridge
from tests.backends.tensorflow.helpers import both_modes
from tests.support import assert_valid_json, blamed, problems

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]], np.float32)


def diagnose(step, wrap=lambda f: f):
    """`step` stands between the parameters `before` and `after`."""
    params = {"before": tf.Variable([0.5, -0.75, 1.25]), "after": tf.Variable([1.0, 2.0, 3.0])}

    def loss(p, x):
        return tf.reduce_sum(tf.tanh(0.1 * p["after"] * tf.cast(step(x * p["before"]), tf.float32)))

    report = gradbridge.diagnose(wrap(loss), params, tf.constant(X))
    assert_valid_json(report)
    return report


def assert_blames(report, step, status, cause):
    verdict = report["before"]
    assert (verdict.status, verdict.cause) == (status, cause), report
    assert verdict.location.line == step.__code__.co_firstlineno, report
    assert len(problems(report)) == 1, report


DISCRETE = {
    "round": lambda h: tf.round(h * 3),
    "sign": lambda h: tf.sign(h),
    "floor_division": lambda h: h // 0.3,
    "comparison": lambda h: h > 0,
    "integer_cast": lambda h: tf.cast(h * 3, tf.int32),
    "one_hot_argmax": lambda h: tf.one_hot(tf.argmax(h, 1), 3),
    "argsort": lambda h: tf.argsort(h),
    "top_k_indices": lambda h: tf.math.top_k(h, 3).indices,
    "where": lambda h: tf.where(h > 0, 1.0, 2.0),
    "categorical": lambda h: 1 + tf.random.categorical(h, 3),
    "gather_index": lambda h: tf.gather([1.0, 2.0, 3.0], tf.argmin(h, 0)),
    "searchsorted": lambda h: tf.searchsorted([[0.0, 1.0]] * 2, h),
}


@both_modes
@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_steps(name, wrap):
    assert_blames(diagnose(DISCRETE[name], wrap), DISCRETE[name], "blocked", "non_differentiable")


Dataset = tf.data.Dataset
PIPELINES = {
    "iterator": lambda h: next(iter(Dataset.from_tensor_slices(h).batch(2))),
    "optional": lambda h: iter(Dataset.from_tensors(h)).get_next_as_optional().get_value(),
    "single_element": lambda h: Dataset.from_tensors(h).get_single_element(),
    "closure_of_map": lambda h: next(iter(Dataset.from_tensors(X).map(h.__mul__))),
}


@both_modes
@pytest.mark.parametrize("name", PIPELINES)
def test_a_value_that_goes_through_a_dataset_is_cut_not_discarded(name, wrap):
    report = diagnose(PIPELINES[name], wrap)
    assert_blames(report, PIPELINES[name], "blocked", "no_gradient_rule")
    assert "tf.data" in str(report)


@both_modes
def test_data_from_a_dataset_raises_no_alarm(wrap):
    assert not diagnose(lambda h: h * next(iter(Dataset.from_tensors(X))), wrap).findings


EXITS = {
    "numpy": lambda h: h.numpy(),
    "float": lambda h: float(tf.reduce_sum(h)),
    "asarray": lambda h: np.asarray(h),
    "array_of_list": lambda h: np.array([h[0], h[1]]),
    "ufunc": lambda h: np.exp(h),
    "reduction": lambda h: np.mean(h),
    "concatenate": lambda h: np.concatenate([h, h]),
    "dot": lambda h: np.dot(X.T, h),
    "math": lambda h: math.exp(h[0, 0]),
    "scipy_ufunc": lambda h: scipy.special.erf(h),
    "scipy_function": lambda h: scipy.special.softmax(h, axis=1),
    "constant_of_scalars": lambda h: tf.constant([h[0, 0].numpy(), 1.0, 2.0]),
    "list": lambda h: h.numpy().tolist(),
    "dlpack": lambda h: tf.experimental.dlpack.from_dlpack(tf.experimental.dlpack.to_dlpack(h)),
}


@pytest.mark.parametrize("name", EXITS)
def test_ways_out_of_the_framework(name):
    report = diagnose(EXITS[name])
    assert_blames(report, EXITS[name], "blocked", "left_framework")
    assert not problems(report)[0].likely


WRAPPED = {
    "numpy_function": lambda h: tf.numpy_function(np.exp, [h], tf.float32),
    "py_function": lambda h: tf.py_function(lambda t: np.exp(t.numpy()), [h], tf.float32),
    "py_function_rewrapped": lambda h: tf.py_function(lambda t: tf.constant(t.numpy()), [h], tf.float32),
}


@both_modes
@pytest.mark.parametrize("name", WRAPPED)
def test_wrapped_python(name, wrap):
    assert_blames(diagnose(WRAPPED[name], wrap), WRAPPED[name], "blocked", "left_framework")


@pytest.mark.parametrize("name", ["numpy", "ufunc"])
def test_numpy_while_tracing_is_a_verdict_if_it_is_the_fault(name):
    report = diagnose(EXITS[name], tf.function)
    assert_blames(report, EXITS[name], "blocked", "left_framework")
    assert "run eagerly" in report.caveats[0]


def test_eager_fallback_draws_the_same_random_numbers():
    drawn = []
    step = lambda h: (drawn.append(random.random()), h.numpy())[1]  # noqa: E731
    random.seed(0)
    assert_blames(diagnose(step, tf.function), step, "blocked", "left_framework")
    assert len(drawn) > 1 and set(drawn) == {random.Random(0).random()}


def test_numpy_while_tracing_stays_an_error_if_it_is_a_log():
    with pytest.raises(AttributeError, match="no attribute 'numpy'"):
        diagnose(lambda h: (h.numpy(), h)[1], tf.function)


def _on_another_thread(h):
    with ThreadPoolExecutor() as pool:
        return pool.submit(tf.sin, h).result()


UNSEEN = {"buffer": lambda h: memoryview(h).tolist(), "thread": _on_another_thread}


@pytest.mark.parametrize("name", UNSEEN)
def test_use_that_no_trace_sees_is_not_called_unused(name):
    report = diagnose(UNSEEN[name])
    assert (report["before"].status, report["after"].status) == ("unknown", "ok")


def test_checking_an_unused_variable_leaves_its_values():
    used, spare = tf.Variable([1.0, 2.0]), tf.Variable([3.0, 4.0], dtype=tf.float16)
    report = gradbridge.diagnose(lambda p: tf.reduce_sum(p["used"]), {"used": used, "spare": spare})
    assert report["spare"].cause == "never_read"
    assert spare.numpy().tolist() == [3.0, 4.0]


def test_a_new_variable_is_a_state_write():
    step = lambda h: tf.Variable(h)  # noqa: E731
    assert_blames(diagnose(step), step, "blocked", "state_write")


def _logged(h):
    tf.print(tf.reduce_mean(h), tf.argmax(h), output_stream="file:///dev/null")
    tf.debugging.assert_all_finite(h, "h")
    return h


def _tensor_array(h):
    rows = tf.TensorArray(tf.float32, size=2)
    for index in tf.range(2):
        rows = rows.write(index, tf.sin(h[index]))
    return rows.stack()


def _until_large(h):
    return tf.while_loop(lambda v: tf.norm(v) < 10, lambda v: [v * 2], [h])[0]


HEALTHY = {
    "logsumexp": lambda h: tf.reduce_logsumexp(h, 0),
    "sigmoid_cross_entropy": lambda h: tf.nn.sigmoid_cross_entropy_with_logits(tf.ones_like(h), h),
    "moments": lambda h: tf.add(*tf.nn.moments(h, 0)),
    "sort": lambda h: tf.sort(h),
    "dropout": lambda h: tf.nn.dropout(h, 0.1),
    "identity": lambda h: tf.identity(copy.deepcopy(h) if tf.executing_eagerly() else h),
    "logged": _logged,
    "tensor_array": _tensor_array,
    "until_large": _until_large,
    "map_fn": lambda h: tf.map_fn(tf.cumsum, h),
    "scan": lambda h: tf.scan(lambda a, b: a * b, h),
    "vectorized_map": lambda h: tf.vectorized_map(tf.sin, h),
    "switch_case": lambda h: tf.switch_case(tf.size(h) - 5, [lambda: -h, lambda: h * h]),
    "nested_function": tf.function(lambda h: tf.function(tf.sin)(h)),
    "recompute": tf.recompute_grad(lambda h: tf.sin(h)),
    "pass_through": tf.grad_pass_through(lambda h: tf.round(h * 3)),
    "py_function": lambda h: tf.py_function(tf.sin, [h], tf.float32),
    "fft": lambda h: tf.abs(tf.signal.fft(tf.cast(h, tf.complex64))),
    "ragged": lambda h: tf.RaggedTensor.from_tensor(h, [3, 1]).to_tensor(),
    "sparse": lambda h: tf.sparse.sparse_dense_matmul(tf.sparse.eye(2), h),
    "half": lambda h: tf.cast(h, tf.bfloat16),
    "shape_only": lambda h: h + tf.zeros_like(h) + tf.ones(tf.shape(h)),
}


@both_modes
@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name, wrap):
    report = diagnose(HEALTHY[name], wrap)
    assert report.ok and report["before"].status == "ok", report
    assert name == "until_large" or not report.findings, report


def test_logging_through_numpy_is_no_cut():
    log = []

    def step(h):
        log.append((f"{h}", h.numpy(), np.mean(h), float(h[0, 0]), np.shape(h)))
        return tf.nn.dropout(h, 0.1) + tf.random.normal(h.shape)

    assert not diagnose(step).findings


def test_an_escape_is_confirmed_despite_random_draws():
    step = lambda h: tf.random.normal((3,), seed=1) + tf.random.uniform((3,)) + h.numpy()  # noqa: E731
    assert not problems(diagnose(step))[0].likely


NUMERICAL = {
    "dead_relu": (lambda h: 1 + tf.nn.relu(h - 100), "zero", "zeroed"),
    "cancelling": (lambda h: 1 + (h - h), "zero", "zeroed"),
    "softmax_of_one": (lambda h: tf.nn.softmax(h[..., None])[..., 0], "zero", "zeroed"),
    "root_at_zero": (lambda h: tf.sqrt(h + 0.9375), "nonfinite", "backward"),
    "masked_log": (lambda h: tf.where(h > 0, h * tf.math.log(h), 1.0), "nonfinite", "forward"),
}


@both_modes
@pytest.mark.parametrize("name", NUMERICAL)
def test_zeros_and_nans_are_placed(name, wrap):
    step, status, cause = NUMERICAL[name]
    assert_blames(diagnose(step, wrap), step, status, cause)


@both_modes
def test_a_missing_rule_costs_no_other_verdict(wrap):
    step = lambda h: tf.raw_ops.ResizeArea(images=h[None, ..., None], size=(2, 3))[0, ..., 0]  # noqa: E731
    report = diagnose(step, wrap)
    assert_blames(report, step, "blocked", "no_gradient_rule")
    assert report["after"].status == "ok"


@both_modes
def test_a_custom_gradient_that_returns_none(wrap):
    @tf.custom_gradient
    def scaled(h, factor):
        return h * factor, lambda upstream: (upstream * factor, None)

    step = lambda h: scaled(tf.constant(X), h)  # noqa: E731
    assert_blames(diagnose(step, wrap), step, "blocked", "stop_gradient")


@both_modes
def test_a_cut_inside_a_loop_and_a_branch(wrap):
    def step(h):
        total = tf.zeros_like(h)
        for index in tf.range(3):
            if index > 0:
                total += tf.stop_gradient(h)
        return total

    assert blamed(diagnose(step, wrap)["before"]) == "total += tf.stop_gradient(h)"


@both_modes
def test_a_dead_summand_is_found_beside_weight_decay(wrap):
    def loss(p, x):
        hits = tf.cast(x * p["w"] > 0, tf.float32)
        return tf.reduce_mean(hits) + 0.01 * tf.nn.l2_loss(p["w"])

    (finding,) = problems(gradbridge.diagnose(wrap(loss), {"w": tf.Variable(X[0])}, X))
    assert finding.kind == "dead_term" and blamed(finding).startswith("hits =")


@both_modes
def test_a_branch_that_is_not_taken(wrap):
    def loss(p, x):
        return tf.reduce_sum(tf.cond(tf.reduce_sum(x) > 0, lambda: x * p["a"], lambda: x * p["b"]))

    report = gradbridge.diagnose(wrap(loss), {"a": tf.Variable(1.0), "b": tf.Variable(1.0)}, tf.constant(X))
    assert report["a"].status == "ok" and report["b"].status == "unused", report


@both_modes
def test_variables_given_straight_to_operations(wrap):
    params = [tf.Variable([1.0], name=name) for name in "abcd"]

    def loss(p):
        return tf.reduce_sum(tf.square(p[0]) + tf.concat(p[1:3], 0) + tf.sign(p[3]))

    report = gradbridge.diagnose(wrap(loss), params)
    assert [verdict.status for verdict in report.parameters] == ["ok", "ok", "ok", "blocked"]


@both_modes
def test_a_shape_is_no_read(wrap):
    params = {"used": tf.Variable(1.0), "sized": tf.Variable([1.0], shape=[None])}
    loss = wrap(lambda p: p["used"] * tf.cast(tf.shape(p["sized"])[0], tf.float32))
    assert gradbridge.diagnose(loss, params)["sized"].cause == "never_read"


def test_tiny_and_huge_gradients_keep_their_norms():
    params = {"tiny": tf.Variable([1.0, 1.0]), "huge": tf.Variable([0.0, 0.0])}
    report = gradbridge.diagnose(lambda p: tf.reduce_sum(1e-30 * p["tiny"] + 1e25 * p["huge"]), params)
    norms = [verdict.gradient.norm for verdict in report.parameters]
    np.testing.assert_allclose(norms, np.sqrt(2) * np.array([1e-30, 1e25]), rtol=1e-5)


def test_each_of_many_parameters_keeps_its_own_norm():
    params = [tf.Variable(float(size)) for size in range(1, 601)]
    report = gradbridge.diagnose(lambda p: tf.nn.l2_loss(tf.stack(p)), params)
    assert [verdict.gradient.norm for verdict in report.parameters] == pytest.approx(list(range(1, 601)))


def test_plain_and_ragged_tensors_as_parameters():
    params = {"plain": tf.constant([3.0, 4.0]), "ragged": tf.ragged.constant([[3.0], [], [4.0]])}
    report = gradbridge.diagnose(
        lambda p: tf.nn.l2_loss(p["plain"]) + tf.reduce_sum(p["ragged"] ** 2), params
    )
    assert [verdict.gradient[:2] for verdict in report.parameters] == [(5, "dense"), (10, "ragged")]


def test_connectivity_runs_no_backward_pass():
    @tf.custom_gradient
    def guarded(x):
        return x * 2, lambda _: pytest.fail("the backward pass ran")

    params = {"a": tf.Variable(1.0), "b": tf.Variable(1.0)}
    links = gradbridge.connectivity(lambda p: {"one": guarded(p["a"]), "two": tf.round(p["b"])}, params)
    assert [links["total"][name].status for name in params] == ["ok", "blocked"]


def test_a_concrete_function_keeps_its_own_error():
    w = tf.Variable(tf.ones((1, 2, 2, 1)))
    shrink = tf.function(lambda: tf.raw_ops.ResizeArea(images=w, size=(1, 1))).get_concrete_function()
    assert gradbridge.diagnose(lambda: tf.reduce_sum(shrink()), [w]).parameters[0].cause == "no_gradient_rule"
    with pytest.raises(LookupError), tf.GradientTape():
        shrink()


def test_a_saved_model(tmp_path):
    module = tf.Module()
    module.used, module.held = tf.Variable(2.0, name="used"), tf.Variable(3.0, name="held")
    forward = lambda x: tf.reduce_sum(tf.map_fn(lambda r: r * module.used, x)) * tf.stop_gradient(module.held)  # noqa: E731
    module.forward = tf.function(forward, input_signature=[tf.TensorSpec((None, 3))])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    report = gradbridge.diagnose(lambda: loaded.forward(X), [loaded.used, loaded.held])
    assert (report["used"].status, report["held"].cause) == ("ok", "stop_gradient")


def test_a_stale_trace_is_pointed_out():
    params = {"w": tf.Variable(1.0)}
    loss = tf.function(lambda: 2 * params["w"])
    old = params["w"]
    assert loss() == 2 * old
    params["w"] = tf.Variable(2.0)
    assert "cached trace" in " ".join(gradbridge.diagnose(loss, params).caveats)


def test_xla():
    step = lambda h: tf.round(h * 3)  # noqa: E731
    assert_blames(diagnose(step, tf.function(jit_compile=True)), step, "blocked", "non_differentiable")


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda w: gradbridge.diagnose(w * 2, [w]), "Pass a function"),
        (lambda w: gradbridge.diagnose(lambda p: 1.0, [w]), "not a tensor"),
        (lambda w: gradbridge.diagnose(lambda p: w, [w, "text"]), "params.1 is a str"),
        (lambda w: gradbridge.diagnose(lambda p: w, [w], feed={}), "no symbolic inputs"),
        (lambda w: gradbridge.diagnose(lambda p: w, tf.Module()), "holds no parameters"),
        (lambda w: gradbridge.diagnose(lambda p: w, [w], optimizer="adam"), "Pass a Keras optimizer"),
    ],
)
def test_bad_input(call, advice):
    with pytest.raises(gradbridge.UsageError, match=advice):
        call(tf.Variable(1.0))
