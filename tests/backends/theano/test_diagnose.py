"""Names, feeds, values, loss functions, state and bad input."""

import importlib
import os
import sys
import threading

import numpy as np
import pytest

import gradbridge
from gradbridge.plugin import intercept
from tests.backends.theano.helpers import (
    DoubleWithRule,
    assert_matches_grad,
    shared,
    verdicts,
)
from tests.backends.theano.installed import (
    NAME,
    Op,
    gradient,
    ifelse,
    library,
    sigmoid,
    softmax,
    stream,
    tt,
)
from tests.support import blamed, problems, python


def test_all_disconnected_variables_are_named_at_once():
    params = [library.shared(np.ones(2), name=f"w{index}") for index in range(1000)]
    lost = [f"w{index}" for index in (3, 77, 200, 512, 640, 901, 999)]
    loss = tt.sum([tt.sum(w**2) for w in params if w.name not in lost])
    (finding,) = gradbridge.diagnose(loss, params).findings
    assert (finding.kind, list(finding.parameters)) == ("never_read", lost)
    assert blamed(finding).startswith("params = [library.shared")


def test_unnamed_variable_gets_its_position_and_its_line():
    used = library.shared(np.ones(2))
    forgotten = library.shared(np.ones(2))
    report = gradbridge.diagnose(used.sum(), [used, forgotten])
    assert verdicts(report) == {"0": "ok", "1": "unused/never_read"}
    assert blamed(report["1"]) == "forgotten = library.shared(np.ones(2))"


def test_unnamed_variable_behind_a_cut_gets_its_line_too():
    rounded = library.shared(np.ones(2))
    line = sys._getframe().f_lineno - 1
    assert (
        f"0 at test_diagnose.py:{line}" in gradbridge.diagnose(tt.floor(rounded).sum(), [rounded]).caveats[0]
    )


def test_zero_that_is_checked_again_through_a_softmax(capfd):
    w = shared("w", 2, 1)
    report = gradbridge.diagnose(tt.sum(softmax(tt.concatenate([w, w], axis=1))[:, 0]), [w], feed={})
    assert (report["w"].status, report.caveats, capfd.readouterr().err) == ("zero", (), "")


def test_typed_list_has_no_rule():
    w = shared("w", 2)
    first = importlib.import_module(f"{NAME}.typed_list").make_list([w, w])[0]
    for feed in (None, {}):
        assert verdicts(gradbridge.diagnose(first.sum(), [w], feed=feed)) == {"w": "blocked/no_gradient_rule"}


def test_names():
    first, second, lone = shared("W", 2), shared("W", 2), shared("lone", 2)
    loss = tt.sum(first * second * lone)
    assert list(gradbridge.diagnose(loss, [first, second, first])) == ["W", "W#2"]
    assert list(gradbridge.diagnose(loss, {"a": [first], "b": second})) == ["a.0", "b"]
    assert list(gradbridge.diagnose(loss, lone)) == ["lone"]


def test_plain_and_computed_variables_as_parameters():
    a, b, unread = tt.dvector("a"), tt.dmatrix("b"), tt.dvector("unread")
    hidden = tt.dot(b, a)
    loss = tt.sum(hidden**2)
    structural = gradbridge.diagnose(loss, [a, b, unread, hidden])
    assert structural.structural and structural["b"].shape == (None, None)
    assert [v.status for v in structural.parameters] == ["ok", "ok", "unused", "ok"]
    report = assert_matches_grad(loss, [a, b, hidden], {a: np.ones(2), b: np.ones((3, 2))})
    assert report["b"].shape == (3, 2)


def test_feed_by_name_and_over_a_shared_value():
    w, x = shared("w", 2), tt.fvector("x")
    report = gradbridge.diagnose(tt.sum(w * x), [w], feed={"x": np.array([3.0, 4.0]), w: [1, 1], "other": 0})
    assert report.loss["total"] == 7 and report["w"].gradient.norm == 5


def test_nothing_is_compiled_and_nothing_evaluated_without_feed():
    class Untouchable(DoubleWithRule):
        def perform(self, node, inputs, outputs):
            raise AssertionError("evaluated")

    def refuse(*args, **options):
        raise AssertionError("compiled")

    w = shared("w", 2)
    with intercept(library.compile.Function, "__init__", refuse):
        assert gradbridge.diagnose(Untouchable(lambda x, g: g)(w).sum(), [w]).structural
        assert gradbridge.diagnose(tt.log(-w).sum(), [w], feed={}).loss


def test_no_c_is_compiled_even_where_a_compiler_is_set(tmp_path):
    program = f"""
import numpy as np, gradbridge, {NAME} as library, {NAME}.tensor as tt
w = library.shared(np.ones(2))
states, _ = library.scan(lambda h: tt.log(h - 2 * tt.ones(2)), outputs_info=w, n_steps=2)
print(bool(library.config.cxx), gradbridge.diagnose(states.sum(), w, feed={{}})["param"].status)
"""
    flags = f"cxx={sys.executable},blas__ldflags=,compiledir={tmp_path}"
    done = python("-c", program, env={f"{NAME.upper()}_FLAGS": flags})
    assert done.stdout.split() == ["True", "nonfinite"], done.stderr
    assert not list(tmp_path.rglob("*.cpp")) and "rror" not in done.stderr


@pytest.mark.parametrize(
    "unstable",
    [
        lambda w: tt.log(sigmoid(-2000 * w)),
        lambda w: tt.log(1 + tt.exp(2000 * w)),
        lambda w: tt.log(softmax(w[:, None] * np.array([0.0, 2000.0])))[:, 0],
        lambda w: library.scan(lambda value: tt.log(1 + tt.exp(2000 * value)), w)[0],
    ],
)
def test_nan_that_the_rewrites_remove_is_no_alarm(unstable):
    w = shared("w", 2)
    assert np.isfinite(assert_matches_grad(unstable(w).sum(), [w]).loss["total"])


def test_nan_stands_where_the_user_compiles_without_those_rewrites():
    program = f"""
import numpy as np, gradbridge, {NAME} as library, {NAME}.tensor as tt
w = library.shared(np.ones(1))
loss = tt.log(1 + tt.exp(2000 * w)).sum()
print(library.grad(loss, w).eval()[0], gradbridge.diagnose(loss, w, feed={{}})["param"].status)
"""
    flags = f"{NAME.upper()}_FLAGS"
    done = python("-c", program, env={flags: f"{os.environ[flags]},optimizer=None"})
    assert done.stdout.split() == ["nan", "nonfinite"], done.stderr


def test_nan_in_the_feed():
    w, x = shared("w", 2), tt.dvector("x")
    product = w * x
    report = gradbridge.diagnose(tt.sum(product**2), [w], feed={x: [1, np.nan]})
    assert blamed(report["w"]) == "product = w * x" and "An input already" in report.findings[0].detail


def test_mask_of_minus_infinity_is_no_origin():
    w = shared("w", 2, 3)
    masked = tt.switch(np.array([[1, 1, 0], [1, 0, 1]]), w, -np.inf)
    assert_matches_grad(softmax(masked)[:, 0].sum(), [w])


def test_learned_mask_of_minus_infinity_is_a_cut():
    w, gate = shared("w", 2, 3), shared("gate", 2, 3)
    masked = tt.switch(gate > 0, w, -np.inf)
    report = gradbridge.diagnose(softmax(masked)[:, 0].sum(), [w, gate])
    assert verdicts(report) == {"w": "ok", "gate": "blocked/non_differentiable"}


def test_branch_that_ifelse_skips_may_be_invalid():
    w, x = shared("w", 2), tt.dvector("x")
    scale = ifelse(x.size > 5, x[5], x[0])
    assert_matches_grad(tt.sum(w * scale), [w], {x: np.ones(2)})


def test_error_of_the_forward_pass_reaches_the_user():
    w, x = shared("w", 2), tt.dvector("x")
    with pytest.raises(IndexError):
        gradbridge.diagnose(tt.sum(w * x[5]), [w], feed={x: np.ones(2)})


def test_op_without_python_code_gives_the_structure():
    class Compiled(DoubleWithRule):
        def perform(self, node, inputs, outputs):
            raise NotImplementedError

    w = shared("w", 2)
    report = gradbridge.diagnose(Compiled(lambda x, g: g)(w).sum(), [w], feed={})
    assert report.ok and report.structural and "Compiled has no Python" in report.caveats[0]


def test_rule_that_fails_when_it_is_evaluated():
    class Broken(Op):
        itypes = otypes = [tt.dvector]  # noqa: RUF012

        def perform(self, node, inputs, outputs):
            raise ArithmeticError("no adjoint")

    w, b = shared("w", 2), shared("b", 2)
    doubled = DoubleWithRule(lambda x, g: Broken()(g))(w)
    report = gradbridge.diagnose(tt.sum(doubled * b), [w, b], feed={})
    assert verdicts(report) == {"w": "error/backward_failed", "b": "ok"}
    assert blamed(report["w"]).startswith("doubled") and "no adjoint" in report.findings[0].detail


def test_rule_that_raises_shows_without_feed_too():
    w = shared("w", 2)
    report = gradbridge.diagnose(DoubleWithRule(lambda x, g: 1 / 0)(w).sum(), [w])
    assert report["w"].status == "blocked" and "raises ZeroDivisionError" in report.findings[0].detail


def test_graph_deeper_than_the_recursion_limit():
    w, cut = shared("w", 2), shared("cut", 2)
    hidden = w + tt.floor(cut)
    depth = 1500
    for _ in range(depth):
        hidden = -hidden
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(depth // 3)
    try:
        report = gradbridge.diagnose(hidden.sum(), [w, cut], feed={})
        zero = gradbridge.diagnose(tt.minimum(hidden, 0).sum(), [w], feed={})
    finally:
        sys.setrecursionlimit(limit)
    assert verdicts(report) == {"w": "ok", "cut": "blocked/non_differentiable"}
    assert report["w"].gradient.norm == pytest.approx(np.sqrt(2))
    assert zero["w"].op == "minimum" and "as written" in zero.caveats[0]


def test_named_terms_and_a_dead_one():
    w, x = shared("w", 2), tt.dvector("x")
    terms = {"fit": tt.sum((w - x) ** 2), "count": tt.sum(w > 0)}
    links = gradbridge.connectivity(terms, [w])
    assert [links[term]["w"].status for term in ("total", "fit", "count")] == ["ok", "ok", "blocked"]
    assert [finding.kind for finding in problems(gradbridge.diagnose(terms, [w]))] == ["dead_term"]


def test_weight_decay_does_not_hide_a_cut_data_term():
    w, x = shared("w", 2), tt.dvector("x")
    error = tt.mean(tt.neq(w * x > 0, 1))
    (finding,) = problems(gradbridge.diagnose(error + 1e-4 * tt.sum(w**2), [w]))
    assert finding.kind == "dead_term" and blamed(finding).startswith("error = ")


def test_shared_state_is_left_alone():
    w, count, noise = shared("w", 2), library.shared(0), stream()
    count.default_update = count + 1
    draw = noise.normal(size=(2,))
    loss = tt.sum(tt.log(-w) * draw) + count
    gradbridge.diagnose(loss, [w], feed={})
    assert count.get_value() == 0
    np.testing.assert_array_equal(draw.eval(), stream().normal(size=(2,)).eval())


def test_print_op_stays_quiet(capsys):
    w = shared("w", 2)
    assert gradbridge.diagnose(library.printing.Print("w")(w).sum(), [w], feed={}).ok
    assert capsys.readouterr().out == ""


def test_function_with_data_is_measured_and_one_with_symbols_is_not():
    def loss(params, x):
        return tt.sum(params[0] * x)

    w, x = shared("w", 2), tt.dvector("x")
    assert gradbridge.diagnose(loss, [w], np.array([3.0, 4.0]))["w"].gradient.norm == 5
    assert gradbridge.diagnose(loss, [w], x, feed={x: [3, 4]})["w"].gradient.norm == 5
    assert gradbridge.diagnose(loss, [w], x).structural


def test_get_value_is_blamed_only_where_it_matters():
    def loss(params):
        print(params["logged"].get_value())
        copy = library.shared(params["copied"].get_value())
        return tt.sum(copy * params["logged"]) + len(params["sized"].get_value())

    report = gradbridge.diagnose(loss, {name: shared(name, 2) for name in ("logged", "copied", "sized")})
    assert [v.status for v in report.parameters] == ["ok", "blocked", "unused"]
    assert len(report.findings) == 2 and blamed(report["copied"]).startswith("copy = ")


def test_compiled_function_inside_the_loss():
    front, back, calls = shared("front", 2), shared("back", 2), library.shared(0)
    encode = library.function([], 2 * front, updates={calls: calls + 1})

    def loss(params):
        code = encode()
        return tt.sum(code * back)

    report = gradbridge.diagnose(loss, [front, back])
    assert verdicts(report) == {"front": "blocked/left_framework", "back": "ok"}
    assert blamed(report["front"]) == "code = encode()" and calls.get_value() == 0


def test_write_through_a_borrowed_array_is_undone():
    array = np.ones(2)
    w = library.shared(array, name="w", borrow=True)

    def loss(params):
        w.get_value(borrow=True)[:] += 1
        return tt.sum(w**2)

    assert gradbridge.diagnose(loss, [w]).loss["total"] == 8
    assert w.get_value(borrow=True) is array and array.tolist() == [1, 1]


def test_other_threads_keep_their_writes():
    w, other = shared("w", 2), library.shared(0.0)

    def loss(params):
        thread = threading.Thread(target=other.set_value, args=(1.0,))
        thread.start()
        thread.join()
        return w.sum()

    before = library.compile.SharedVariable.set_value, library.config.traceback__limit
    gradbridge.diagnose(loss, [w])
    assert other.get_value() == 1
    assert (library.compile.SharedVariable.set_value, library.config.traceback__limit) == before


def test_optimizer_as_updates_or_function():
    w, b = shared("w", 2), shared("b", 2)
    loss = tt.sum(w * b)
    updates = [(w, w - library.grad(loss, w))]
    for optimizer in (updates, dict(updates), library.function([], loss, updates=updates)):
        (finding,) = gradbridge.diagnose(loss, [w, b], optimizer=optimizer).findings
        assert (finding.kind, finding.parameters) == ("not_in_optimizer", ("b",))


def test_missing_inputs_are_named():
    w, x = shared("w", 2), tt.dvector("x")
    y = tt.dvector()
    with pytest.raises(gradbridge.UsageError, match=r"'x' \(.*an unnamed input \(.*test_diagnose.py:\d+"):
        gradbridge.diagnose(tt.sum(w * x * y), [w], feed={})


def test_bad_input():
    w, x, twin = shared("w", 2), tt.dvector("x"), tt.dvector("x")
    doubled = 2 * x
    loss = tt.sum(w * doubled)
    for arguments, options, message in [
        ((w * x, [w]), {}, "must be a scalar"),
        ((library.function([x], loss), [w]), {}, "compiled function"),
        ((loss, [w, np.ones(2)]), {}, "params.1 is a numpy.ndarray"),
        ((loss, [w]), {"feed": {x: np.ones((2, 2))}}, "does not fit its type"),
        ((loss, [w]), {"feed": {x: twin}}, "does not fit its type"),
        ((loss, [w]), {"feed": {3: 1.0}}, "has a int as a key"),
        ((loss, [w]), {"feed": {doubled: np.ones(2)}}, "which is computed"),
        ((loss + twin.sum(), [w]), {"feed": {"x": np.ones(2)}}, "2 inputs are named 'x'"),
        ((loss, [w]), {"optimizer": "sgd"}, "Pass the updates"),
        ((gradient.disconnected_type(), [w]), {}, "not a tensor"),
    ]:
        with pytest.raises(gradbridge.UsageError, match=message):
            gradbridge.diagnose(*arguments, **options)
