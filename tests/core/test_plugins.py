import ast
import inspect
import threading
import types
from functools import partial

import pluggy
import pytest

import gradbridge
from gradbridge import Finding, hookimpl
from gradbridge.cli import main
from gradbridge.plugin import Explanation, Locator, intercept
from gradbridge.testing import assert_gradients_flow
from gradbridge.toolkit.locator import call_user_code
from tests.core.sketches import SketchBackend, healthy, summary, with_cut
from tests.support import python

FRAMEWORKS = {"torch", "jax", "tensorflow", "keras", "theano", "pytensor", "scipy"}


def test_neither_the_import_nor_the_plugins_load_a_framework():
    program = """
import sys, numpy, gradbridge, gradbridge.testing, gradbridge.cli
gradbridge.densify({"w": numpy.ones(2)})
gradbridge.cli.main(["backends"]), gradbridge.cli.main(["explain", "blocked"])
with gradbridge.watch(): pass
print(*sys.modules)
"""
    done = python("-c", program)
    assert done.returncode == 0, done.stderr
    assert not FRAMEWORKS & set(done.stdout.splitlines()[-1].split())


@pytest.mark.swallows("libmagic")
def test_a_plugin_that_fails_to_load_is_named_and_stops_no_other(tmp_path):
    metadata = tmp_path / "faulty-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[gradbridge]\naaa = faulty_plugin\n")
    (tmp_path / "faulty_plugin.py").write_text("raise OSError('libmagic.so is missing')")
    env = {"PYTHONPATH": str(tmp_path)}
    listing = python("-m", "gradbridge", "backends", env=env).stdout
    assert "failed to load: OSError: libmagic.so is missing" in listing and "\njax " in listing
    error = python("-c", "import gradbridge; gradbridge.diagnose(lambda p: p, ['w'])", env=env).stderr
    assert "GradbridgeWarning: The plugin 'aaa' failed to load" in error
    assert "'aaa' failed to load" in error.splitlines()[-1]


def backend_plugin(**members):
    backend = type("Other", (SketchBackend,), members)()
    return types.SimpleNamespace(gradbridge_backend=hookimpl(lambda: backend))


def test_mixed_frameworks_are_refused(plug_in):
    plug_in(backend_plugin(name="words", owns=lambda _, value: isinstance(value, str)))
    with pytest.raises(
        gradbridge.UsageError, match=r"params\.a belongs to sketch; params\.b belongs to words"
    ):
        gradbridge.diagnose(lambda p: p, {"a": healthy("w"), "b": "text"})
    with pytest.raises(gradbridge.UsageError, match="arguments belong to sketch"):
        healthy("w").report(backend="words")


def test_a_framework_that_is_not_installed(plug_in):
    plug_in(backend_plugin(name="absent", modules=("absentflow",), version=lambda _: None))
    with pytest.raises(gradbridge.BackendUnavailableError, match="needs absentflow, which is not installed"):
        healthy("w").report(backend="absent")


def test_a_misspelt_hook_is_refused_and_leaves_nothing_behind():
    with pytest.raises(pluggy.PluginValidationError, match="gradbridge_chek"):
        gradbridge.register(types.SimpleNamespace(gradbridge_chek=hookimpl(lambda report: None)))
    assert healthy("w").report().ok


def test_checks_add_findings_and_sinks_see_them(plug_in):
    class Plugin:
        @hookimpl
        def gradbridge_check(self, report, graph):
            yield Finding("too_deep", "warning", f"{len(graph)} nodes", parameters=("w",))

        @hookimpl
        def gradbridge_report(self, report):
            seen.append(report)

    seen = []
    plug_in(Plugin())
    assert summary(healthy("w").report()) == summary(seen[0]) == [("warning", "too_deep", None, ("w",))]
    assert healthy("w").report(ignore="w").ok


@pytest.mark.parametrize("check", [lambda: 1 / 0, lambda: ["not a finding"]])
@pytest.mark.swallows("gradbridge_check is left out")
def test_a_failing_check_costs_only_a_warning(plug_in, check):
    plug_in(types.SimpleNamespace(gradbridge_check=hookimpl(check)), "careless")
    with pytest.warns(gradbridge.GradbridgeWarning, match="'careless' failed in gradbridge_check"):
        assert healthy("w").report().ok


def test_the_assertion_and_the_exception_are_the_report():
    assert assert_gradients_flow(lambda sketch: sketch, healthy("w")).ok
    with pytest.raises(AssertionError, match=r"(?s)error\[stop_gradient\].*model\.py:3"):
        assert_gradients_flow(lambda sketch: sketch, with_cut(["a"], ["b"]))
    report = with_cut(["a"], ["b"]).report()
    with pytest.raises(gradbridge.GradientError) as caught:
        report.raise_for_problems()
    assert str(caught.value) == str(report) and caught.value.report is report


def test_patches_overlap_spare_other_threads_and_come_off():
    class Base:
        def answer(self):
            return 1

    class Derived(Base):
        pass

    first = intercept(Derived, "answer", lambda original, self: original(self) + 10)
    first.__enter__()
    with (
        pytest.raises(KeyboardInterrupt),
        intercept(Derived, "answer", lambda original, self: original(self) * 2),
    ):
        answers = [Derived().answer()]
        thread = threading.Thread(target=lambda: answers.append(Derived().answer()))
        thread.start()
        thread.join()
        first.__exit__(None, None, None)
        answers.append(Derived().answer())
        raise KeyboardInterrupt
    assert answers == [22, 1, 2] and "answer" not in vars(Derived)


def test_a_location_is_the_innermost_user_frame_with_the_library_frame():
    framework, library = (pluggy.__file__, 1, "call"), ("/env/site-packages/zoo/net.py", 2, "forward")
    user, caller = ("train.py", 3, "loss"), ("main.py", 4, "main")
    boundary = (call_user_code.__code__.co_filename, 0, "call_user_code")
    locator = Locator("pluggy")
    found = locator.in_frames([framework, library, framework, user, boundary, caller])
    assert (found[:3], found.library[:3]) == (user, library)
    assert locator.in_frames([framework, library, boundary, caller])[:3] == library
    assert locator.in_frames([framework, boundary, caller]) is None
    assert locator.here().with_source().source.startswith("assert locator.here()")


@pytest.mark.parametrize("outer", ["train.py", "/env/site-packages/zoo/net.py", pluggy.__file__])
@pytest.mark.parametrize("inner", ["layers.py", "/env/site-packages/zoo/layers.py", pluggy.__file__])
def test_a_module_call_adds_its_path_and_changes_no_line(outer, inner):
    locator = Locator("pluggy")

    def in_file(file, source):
        return eval(compile(source, file, "eval"), {"locator": locator})

    run = in_file(pluggy.__file__, "lambda path, inside, forward: forward(locator.entering(path, inside))")
    layer = in_file(inner, "lambda inside: (locator.here(inside), locator.here())")
    block = in_file(outer, "lambda run, layer, inside: run('block.layer', inside, layer)")
    inside, alone = run("block", None, partial(block, run, layer))
    assert inside == alone._replace(module="block.layer")
    assert alone.file == next((file for file in (inner, outer) if "/" not in file), __file__)


def test_checks_and_sinks_obey_pluggys_order_and_wrappers(plug_in):
    calls = []

    def plugin(label, **order):
        def gradbridge_check():
            yield Finding(label, "note", label)

        sink = hookimpl(lambda: calls.append(label), **order)
        return types.SimpleNamespace(
            gradbridge_check=hookimpl(gradbridge_check, **order), gradbridge_report=sink
        )

    class Wrapper:
        @hookimpl(wrapper=True)
        def gradbridge_check(self):
            return [[finding for finding in findings if finding.kind != "plain"] for findings in (yield)]

        @hookimpl(hookwrapper=True)
        def gradbridge_report(self):
            calls.append("before")
            yield
            calls.append("after")

    for each in (plugin("first", tryfirst=True), plugin("plain"), plugin("last", trylast=True), Wrapper()):
        plug_in(each)
    assert [finding.kind for finding in healthy("w").report().findings] == ["first", "last"]
    assert calls == ["before", "first", "plain", "last", "after"]


@pytest.mark.parametrize("fails_at", ["start", "end", "result"])
@pytest.mark.swallows("gradbridge_check is left out")
def test_a_failing_wrapper_stops_no_check(plug_in, fails_at):
    def wrapper():
        assert fails_at != "start"
        yield
        assert fails_at != "end"
        return ["no list of findings"]

    plug_in(types.SimpleNamespace(gradbridge_check=hookimpl(lambda: [Finding("mine", "note", "kept")])))
    plug_in(types.SimpleNamespace(gradbridge_check=hookimpl(wrapper, wrapper=True)), "careless")
    with pytest.warns(gradbridge.GradbridgeWarning, match="'careless' failed"):
        assert [finding.message for finding in healthy("w").report().findings] == ["kept"]


def test_a_plugin_describes_its_kinds_and_its_findings_show_their_parameters(plug_in, capsys):
    class Plugin:
        @hookimpl
        def gradbridge_kinds(self):
            return {"too_wild": Explanation("A gradient is above 1000.", hint="clip it.")}

        @hookimpl
        def gradbridge_check(self):
            yield Finding("too_wild", "warning", "the gradient is wilder than most", parameters=["wild"])
            yield Finding("too_wild", "warning", "the gradient of calm is large", parameters=["calm"])

    plug_in(Plugin())
    report = healthy("calm", "wild").report(allow="too_wild")
    assert report.ok and [f.detail for f in report.findings] == [
        "It concerns 1 parameter: wild (2 values).",
        "",
    ]
    with pytest.raises(gradbridge.UsageError, match="Did you mean too_wild"):
        healthy("w").report(allow="to_wild")
    for arguments in (["explain"], ["explain", "too_wild"]):
        assert main(arguments) == 0 and "A gradient is above 1000." in capsys.readouterr().out


@pytest.mark.parametrize("owner", [gradbridge.plugin, gradbridge.testing])
def test_help_shows_the_whole_contract(owner):
    """Python drops a text beneath a field, so a class describes its fields in its own docstring."""
    for name in owner.__all__:
        value = getattr(owner, name)
        if getattr(value, "__name__", None) == name:
            tree = ast.parse(inspect.getsource(value)).body[0]
            assert ast.get_docstring(tree), name
            if inspect.isclass(value):
                assert not any(isinstance(statement, ast.Expr) for statement in tree.body[1:]), name
