import pytest

import gradbridge
from gradbridge.evidence.graph import readers
from gradbridge.plugin import Failure, Gradient, Graph, Location
from tests.core.sketches import Sketch, at, healthy, summary, with_cut


def test_one_cut_is_one_finding():
    report = with_cut(["encoder.w", "encoder.b"], ["head.w"]).report()
    assert summary(report) == [("error", "stop_gradient", 3, ("encoder.w", "encoder.b"))]
    assert "2 parameters: encoder.* (4 values)" in report.findings[0].message
    assert report.connectivity == {"total": {"encoder.w": "blocked", "encoder.b": "blocked", "head.w": "ok"}}
    assert [(step.location.line, step.cause) for step in report.findings[0].path] == [
        (2, None),
        (3, "stop_gradient"),
        (9, None),
    ]


def test_the_first_cut_on_the_path_with_the_fewest_is_blamed_and_the_rest_are_listed():
    s = Sketch("w")
    longer = s.cut("stop_gradient", 3, s.cut("stop_gradient", 2, s.cut("stop_gradient", 1, s.nodes[0])))
    shorter = s.cut("state_write", 5, s.cut("non_differentiable", 4, s.nodes[0]))
    (finding,) = s.ends(s.op("matmul", 6, longer, shorter)).report().findings
    assert (finding.kind, finding.location.line) == ("non_differentiable", 4)
    assert [(step.cause, step.location.line) for step in finding.related] == [("state_write", 5)]


def test_among_equal_paths_a_mask_is_not_the_culprit():
    s = Sketch("w")
    mask, held = s.cut("non_differentiable", 1, s.nodes[0]), s.cut("stop_gradient", 2, s.nodes[0])
    assert s.ends(s.op("where", 3, mask, held)).report()["w"].location.line == 2


def test_cuts_in_one_scope_are_one_finding_and_each_parameter_keeps_its_line():
    s = Sketch("a", "b")
    cuts = [
        s.cut("not_recorded", line, node, scope=at(1)) for line, node in zip((2, 3), s.nodes, strict=True)
    ]
    report = s.ends(s.op("matmul", 4, *cuts)).report()
    assert summary(report) == [("error", "not_recorded", 1, ("a", "b"))]
    assert [verdict.location.line for verdict in report.parameters] == [2, 3]


def test_unused_parameters_are_grouped_at_their_last_use():
    s = Sketch("used", "first", "second", "idle")
    s.op("print", 4, s.op("matmul", 3, s.op("matmul", 2, s.nodes[1], s.nodes[0]), s.nodes[2]))
    assert summary(s.ends(s.op("tanh", 5, s.nodes[0])).report()) == [
        ("warning", "discarded", 4, ("first", "second")),
        ("warning", "never_read", None, ("idle",)),
    ]


def test_a_blind_graph_makes_no_claim_about_unreached_parameters():
    s = Sketch("seen", "unseen")
    s.graph.blind = "Part of it ran elsewhere."
    report = s.ends(s.op("tanh", 1, s.nodes[0])).report()
    assert (report["unseen"].status, report.ok) == ("unknown", False)
    assert "location unknown" in str(report) and "Part of it ran elsewhere." in str(report)


def test_a_back_edge_carries_gradient():
    s = Sketch("w")
    carry = s.op("carry", 1)
    s.graph.connect(s.op("matmul", 2, carry, s.nodes[0]), carry)
    assert s.ends(s.op("tanh", 3, carry)).report().ok


@pytest.mark.parametrize(("cause", "status"), [("no_gradient_rule", "blocked"), ("non_differentiable", "ok")])
def test_a_cut_that_raises_blocks_the_other_paths(cause, status):
    s = Sketch("w")
    assert s.ends(s.op("matmul", 2, s.nodes[0], s.cut(cause, 1, s.nodes[0]))).report()["w"].status == status


def test_real_gradients_overrule_the_graph():
    assert with_cut(["a"], ["b"]).measures(a=0.5, b=1.0).report()["a"].status == "ok"
    assert healthy("a", "b").measures(b=1.0).report()["a"].status == "unknown"
    assert with_cut(["a"], ["b"]).measures(a=0.0, b=1.0).report()["a"].status == "blocked"
    failure = Failure("backward_failed", "relu", at(7), "It was overwritten.")
    assert summary(healthy("a", "b").measures(a=failure, b=1.0).report()) == [
        ("error", "backward_failed", 7, ("a",))
    ]


def test_some_frozen_is_a_note_and_all_frozen_is_an_error():
    for frozen, severity in ((["a"], "note"), (["a", "b"], "error")):
        s = Sketch("a", "b", frozen=frozen)
        assert summary(s.ends(s.op("add", 1, *s.nodes)).report()) == [
            (severity, "not_trainable", None, (*frozen,))
        ]


def test_ignored_parameters_become_notes():
    sketch = with_cut(["a[0]", "b.w"], ["c"])
    assert sketch.report(ignore=["a[0]", "b.*"]).ok
    assert summary(sketch.report(ignore="b.*")) == [
        ("error", "stop_gradient", 3, ("a[0]",)),
        ("note", "stop_gradient", 3, ("b.w",)),
    ]


def test_optimizers_and_repeated_rows():
    sketch = healthy("a", "b", "c").measures(a=Gradient(1.0, "sparse", True), b=1.0, c=1.0)
    assert summary(sketch.report(optimizer=[{"a"}, {"b"}])) == [
        ("warning", "not_in_optimizer", None, ("c",)),
        ("note", "duplicate_indices", None, ("a",)),
    ]


def test_connectivity_has_a_row_for_each_term():
    s = Sketch("a", "b")
    s.ends(fit=s.op("tanh", 1, s.nodes[0]), count=s.cut("non_differentiable", 2, s.nodes[1]))
    links = gradbridge.connectivity(lambda sketch: sketch, s)
    assert {term: [link.status for link in row.values()] for term, row in links.items()} == {
        "total": ["ok", "blocked"],
        "fit": ["ok", "unused"],
        "count": ["unused", "blocked"],
    }
    assert links["count"]["b"].location.line == 2


def test_a_deep_graph_needs_no_recursion_and_gives_a_short_path():
    s = Sketch("w", "v")
    node = s.nodes[0]
    for line in range(30_000):
        node = s.cut("stop_gradient", line, node) if line == 15_000 else s.op("add", line, node)
    (finding,) = s.ends(s.op("matmul", 1, node, s.nodes[1])).report().findings
    assert finding.location.line == 15_000 and len(finding.path) <= 12


@pytest.mark.parametrize(
    ("length", "lines"),
    [
        (6, [1, 2, 3, 4, 5, 6]),
        (7, [1, 2, 3, None, 6, 7]),
        (8, [1, 2, 3, None, 7, 8]),
        (40, [1, 2, 3, None, 39, 40]),
    ],
)
def test_a_long_path_keeps_both_ends_and_each_line_once(length, lines):
    s = Sketch("w")
    node = s.cut("stop_gradient", 1, s.nodes[0])
    for line in range(2, length + 1):
        node = s.op("tanh", line, s.op("matmul", line, node))
    (finding,) = s.ends(node).report().findings
    assert [step.location and step.location.line for step in finding.path] == lines


def test_the_later_cuts_of_a_loop_are_listed_once_and_in_order():
    s = Sketch("w")
    node = s.cut("stop_gradient", 1, s.nodes[0])
    for line in [3, 2] * 20:
        node = s.op("tanh", 4, s.cut("stop_gradient", line, node))
    (finding,) = s.ends(node).report().findings
    assert [step.location.line for step in finding.related] == [3, 2]


def test_readers_turn_the_edges_around():
    sources = {0: [], 1: [0], 2: [0, 1], 3: [2, 0, 3], 4: [0]}
    of = readers(range(4), sources.__getitem__)
    assert [sorted(of(node)) for node in sources] == [[1, 2, 3], [2], [3], [3], []]


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setenv("GRADBRIDGE_MAX_OPERATIONS", "2")
    with pytest.raises(
        gradbridge.GraphTooLargeError, match=r"more than 2 operations.*GRADBRIDGE_MAX_OPERATIONS"
    ):
        healthy("a", "b")
    monkeypatch.setenv("GRADBRIDGE_MAX_OPERATIONS", "many")
    with pytest.raises(gradbridge.UsageError, match="'many'"):
        Graph()


class TestHiddenCuts:
    @pytest.fixture
    def s(self):
        sketch = Sketch("w")
        sketch.hidden = sketch.op("matmul", 1, sketch.nodes[0])
        sketch.fit = sketch.op("mean", 2, sketch.op("square", 2, sketch.hidden))
        return sketch

    def kinds(self, sketch, *end, **terms):
        return [(kind, line) for _, kind, line, _ in summary(sketch.ends(*end, **terms).report())]

    @pytest.mark.parametrize("cause", ["non_differentiable", "stop_gradient", "not_recorded"])
    def test_a_scaled_summand(self, s, cause):
        term = s.op("mul", 4, s.op("mean", 4, s.cut(cause, 3, s.op("abs", 3, s.hidden))))
        assert self.kinds(s, s.op("div", 6, s.op("add", 5, s.fit, term))) == [("dead_term", 3)]

    def test_a_term_in_a_stack(self, s):
        terms = s.op("stack", 4, s.fit, s.cut("stop_gradient", 3, s.op("abs", 3, s.hidden)))
        assert self.kinds(s, s.op("mean", 4, terms)) == [("dead_term", 3)]

    def test_a_named_term(self, s):
        report = s.ends(fit=s.fit, accuracy=s.cut("non_differentiable", 3, s.hidden)).report()
        assert summary(report) == [("error", "dead_term", 3, ("w",))]
        assert "the term 'accuracy'" in report.findings[0].message

    def test_a_constant_summand_is_not_dead(self, s):
        assert self.kinds(s, s.op("add", 4, s.fit, s.op("constant", 3))) == []

    def test_a_straight_through_loss_is_not_dead(self, s):
        hard = s.cut("non_differentiable", 3, s.hidden)
        correction = s.cut("stop_gradient", 4, s.op("sub", 4, hard, s.fit))
        assert {kind for kind, _ in self.kinds(s, s.op("add", 5, s.fit, correction))} == {"partial_cut"}

    def test_the_shift_of_a_log_sum_exp_is_not_dead(self, s):
        shift = s.cut("stop_gradient", 3, s.op("max", 3, s.hidden))
        stable = s.op("log", 4, s.op("exp", 4, s.op("sub", 4, s.hidden, shift)))
        assert self.kinds(s, s.op("add", 5, stable, shift)) == [("partial_cut", 3)]

    def test_a_held_target_under_a_mean_is_not_dead(self, s):
        target = s.cut("stop_gradient", 3, s.op("tanh", 3, s.hidden))
        assert self.kinds(s, s.op("mean", 4, s.op("sub", 4, s.op("exp", 4, s.hidden), target))) == [
            ("partial_cut", 3)
        ]

    def test_cuts_inside_libraries_are_not_noted(self, s):
        in_library = s.cut("stop_gradient", at(3, library=Location("lib.py", 1)), s.hidden)
        in_framework = s.cut("stop_gradient", 4, s.hidden, internal=True)
        assert self.kinds(s, s.op("matmul", 5, s.fit, in_library, in_framework)) == []

    def test_a_blocked_branch_beside_a_shortcut_is_one_finding(self):
        s = Sketch("stem", "branch")
        branch = s.cut("stop_gradient", 2, s.op("matmul", 1, *s.nodes))
        assert self.kinds(s, s.op("square", 4, s.op("add", 3, s.nodes[0], branch))) == [("stop_gradient", 2)]
