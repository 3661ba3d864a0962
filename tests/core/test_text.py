import io

import pytest

from gradbridge.plugin import Location
from gradbridge.wording.names import NameSummary
from tests.core.sketches import Sketch, at, with_cut

HOSTILE = "[red]x[/]\x1b[2J\x9b\u202e\n<b>é"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_it_reads_like_a_compilers_diagnostic():
    library = Location("/env/site-packages/zoo/net.py", 88, "forward", source="return scores.argmax(-1)")
    place = at(41, function="loss", source="code = model.encoder(x)", library=library, module="encoder")
    report = with_cut(["encoder.w", "encoder.b"], ["head.w"], place, "stop_gradient").report()
    assert str(report).splitlines() == [
        "error[stop_gradient]: no gradient reaches 2 parameters: encoder.* (4 values)",
        "  model.py:41 in loss (module encoder)",
        "    code = model.encoder(x)",
        "  inside zoo/net.py:88 in forward",
        "    return scores.argmax(-1)",
        "  stop_gradient passes the value on and drops its gradient.",
        "  hint: remove it, or apply it only to the branch that should stay fixed.",
        "",
        "ok: a gradient reaches 1 parameter: head.w (2 values)",
        "1 error (sketch 1.0, loss 1)",
    ]


def test_many_parameters_fit_in_80_columns():
    report = with_cut(
        [f"encoder.layers.{i}.w" for i in range(500)], [f"encoder.layers.{i}.b" for i in range(500)]
    )
    lines = str(report.report()).splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) < 12 and "496 more" in " ".join(lines)


def test_only_whole_modules_are_folded():
    names = NameSummary(dict.fromkeys(["a/x", "a/y", "b.x", "b.y", "b.z"], ()))
    assert names.patterns(["a/x", "a/y", "b.x", "b.y"]) == "a/*, b.x, b.y"


def test_a_structural_report_says_so():
    sketch = Sketch("w")
    assert "This report is structural" in str(sketch.ends(sketch.nodes[0]).report())


@pytest.fixture
def hostile():
    return with_cut([HOSTILE], ["b"], Location(HOSTILE, 1, HOSTILE, source=HOSTILE)).report()


def test_names_and_source_lines_stay_text(hostile):
    pipe = io.StringIO()
    hostile.show(pipe)
    assert pipe.getvalue() == f"{hostile}\n"
    assert pipe.getvalue().count(r"[red]x[/]\x1b[2J\x9b\u202e\n<b>é") == 4


def test_a_console_that_is_not_utf8(hostile):
    console = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    hostile.show(console)
    console.flush()
    assert rb"<b>\xe9" in console.buffer.getvalue()


@pytest.mark.parametrize(("no_color", "styled"), [("", True), ("1", False)])
def test_colour_on_a_terminal_unless_it_is_declined(hostile, monkeypatch, no_color, styled):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    terminal = Terminal()
    hostile.show(terminal)
    assert ("\x1b" in terminal.getvalue()) == styled and "\x1b[2J" not in terminal.getvalue()
