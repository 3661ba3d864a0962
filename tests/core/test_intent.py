"""What the user declares to be meant: allowed kinds, the comment on a line, and whose code is whose."""

import runpy

import pytest

import gradbridge
from gradbridge.plugin import Location, Locator
from tests.core.sketches import Sketch, SketchBackend, healthy, summary, train, with_cut

CUT = with_cut(["a"], ["b"])


def test_an_allowed_kind_is_a_note():
    assert summary(CUT.report(allow="stop_gradient")) == [("note", "stop_gradient", 3, ("a",))]
    assert not CUT.report(allow=["zeroed"]).ok
    with gradbridge.watch(allow=["stop_gradient"]) as watcher:
        train([CUT] * 20)
    assert watcher.ok


@pytest.mark.parametrize(
    ("allow", "told"),
    [("stop_gradients", "Did you mean stop_gradient"), ("not_observed", "cannot be allowed"), ([3], "a int")],
)
def test_what_cannot_be_allowed_is_refused(allow, told):
    with pytest.raises(gradbridge.UsageError, match=told):
        gradbridge.watch(allow=allow)


def line(text, number=3):
    return Location("model.py", number, source=text)


@pytest.mark.parametrize(
    ("text", "ok"),
    [
        ("h = h.detach()  # gradbridge: intended", True),
        ("h = h.detach() #gradbridge:intended", True),
        ("h = h.detach()  # noqa  # gradbridge: intended, it's the teacher", True),
        ("h = h.detach()  # intended", False),
        ('h = log(h.detach(), "# gradbridge: intended")', False),
    ],
)
def test_the_comment_makes_a_note(text, ok):
    assert with_cut(["a"], ["b"], line(text)).report().ok == ok


def test_the_comment_may_stand_where_recording_is_switched_off():
    s = Sketch("a", "b")
    behind = s.cut("not_recorded", 4, s.nodes[0], scope=line("with no_grad():  # gradbridge: intended"))
    assert s.ends(s.op("matmul", 9, behind, s.nodes[1])).measures(b=1.0).report().ok


def test_an_intended_cut_does_not_hide_another():
    s = Sketch("a", "b")
    meant = s.cut("stop_gradient", line("target = h.detach()  # gradbridge: intended"), s.nodes[0])
    s.ends(s.op("matmul", 9, meant, s.cut("stop_gradient", 5, s.nodes[0]), s.nodes[1])).measures(b=1.0)
    assert summary(s.report()) == [("error", "stop_gradient", 5, ("a",))]


@pytest.mark.parametrize("declared", ["", "project", "project/model.py"])
def test_installed_code_can_be_declared_the_users_own(tmp_path, declared):
    packages, locator = tmp_path / "site-packages", Locator()
    for name in ("project", "project_of_others"):
        (packages / name).mkdir(parents=True)
        (packages / name / "model.py").write_text("place = locator.here()")

    def file_named(name):
        return runpy.run_path(str(packages / name / "model.py"), {"locator": locator})["place"].file

    assert file_named("project") == __file__
    with gradbridge.watch(source=packages / declared if declared else ()):
        assert file_named("project") == (str(packages / "project/model.py") if declared else __file__)
        assert file_named("project_of_others") == __file__
    assert file_named("project") == __file__


@pytest.mark.parametrize(("declare", "found"), [("fixed", ["note"]), ("inputs", []), (None, ["warning"])])
def test_what_need_be_in_no_optimizer(declare, found):
    with gradbridge.watch() as watcher:
        SketchBackend.monitor.optimizer(["a"], stepped=False)
        if declare:
            getattr(SketchBackend.monitor, declare)(["b"])
        train([healthy("a", "b")] * 20)
    assert [finding.severity for finding in watcher.reports[0].findings] == found


def test_a_cut_stands_if_every_parameter_is_in_evaluation_mode():
    with gradbridge.watch() as watcher:
        SketchBackend.monitor.fixed(["a", "b"])
        train([CUT] * 20)
    assert not watcher.ok
