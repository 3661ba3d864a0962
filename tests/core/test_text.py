import fnmatch
import io
import math
import os
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradbridge.plugin import Location
from gradbridge.render.text import wrapped
from gradbridge.wording.names import NameSummary
from tests.across.programs import seeded
from tests.core.histories import finding, with_history
from tests.core.sketches import Sketch, at, healthy, with_cut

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
    report = with_cut(*([f"encoder.layers.{i}.w" for i in range(odd, 1000, 2)] for odd in (0, 1)))
    lines = str(report.report()).splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) < 12 and "496 more" in " ".join(lines)


def test_only_whole_modules_are_folded():
    names = NameSummary(dict.fromkeys(["a/x", "a/y", "b.x", "b.y", "b.z"], ()))
    assert names.patterns(["a/x", "a/y", "b.x", "b.y"]) == "a/*, b.x, b.y"


BLOCKS = [f"h.{i}.{part}" for i in range(12) for part in ("ln_1.w", "ln_2.w", "lora_A", "mlp.w", "mlp.b")]


@pytest.mark.parametrize(
    ("chosen", "folded"),
    [
        (["*A"], "h.*.lora_A"),
        (["*ln_1*", "*mlp*"], "h.*.ln_1.w, h.*.mlp.*"),
        (["*ln_*"], "h.*.ln_*.w"),
        (["h.[2-8].*"], "h.{2..8}.*"),
        (["h.[01235].lora_A"], "h.0.lora_A, h.1.lora_A, h.2.lora_A, h.3.lora_A, h.5.lora_A"),
    ],
)
def test_repeated_names_are_folded(chosen, folded):
    names = [name for name in BLOCKS if any(fnmatch.fnmatch(name, pattern) for pattern in chosen)]
    assert NameSummary(dict.fromkeys(BLOCKS, ())).patterns(names) == folded


def test_a_star_never_covers_another_parameter():
    names = [f"{index}.weight" for index in range(0, 12, 2)]
    assert NameSummary(dict.fromkeys([*names, "head.weight"], ())).patterns(names) == "{0..10}.weight"


def table_of(report):
    lines = str(report).splitlines()
    start = next((i for i, line in enumerate(lines) if line.startswith("gradient norms by layer")), None)
    return [] if start is None else lines[start + 1 : lines.index("", start)]


def test_a_vanishing_gradient_gets_a_table_by_layer():
    names = [f"net.{layer}.{part}" for layer in range(3) for part in "wb"]
    norms = [3e-12, 4e-12, 3e-6, 4e-6, 0.3, 0.4]
    report = with_history(
        names, lambda i, step: norms[i] / step, finding("vanishing", names[:2]), steps=(1, 10)
    )
    assert table_of(report) == [
        "  layer      step 1   step 10    update  log scale",
        "! net.0.*   5.0e-12   5.0e-13   3.5e-16  ##",
        "  net.1.*   5.0e-06   5.0e-07   3.5e-10  #######",
        "  net.2.*   5.0e-01   5.0e-02   3.5e-05  ############",
    ]
    assert "ok: a gradient reaches 4 parameters: net.1.*, net.2.*" in str(report)
    for other in (finding("zeroed", names[:2]), finding("vanishing", names[:2], severity="note")):
        assert table_of(replace(report, findings=(other,))) == []


def test_the_table_of_one_batch_is_in_the_order_of_the_layers():
    names = sorted(f"w{layer}" for layer in range(11))
    report = replace(healthy(*names).report(), findings=(finding("dead_units", ["w2"], severity="note"),))
    head, *rows = table_of(report)
    assert head.split()[:2] == ["layer", "norm"]
    assert [row[:5].strip() for row in rows] == ["w0", "w1", "! w2", *(f"w{i}" for i in range(3, 11))]


def test_an_explosion_is_shown_at_its_last_finite_step():
    report = with_history(
        ["w"], lambda _, step: 10.0**step if step < 40 else math.nan, finding("exploding", "w")
    )
    assert table_of(report)[1].split()[:4] == ["!", "w", "1.0e+01", "1.0e+17"]


def test_one_affected_parameter_in_5000_has_its_own_row():
    names = [
        f"model.encoder.stack.blocks.{i}.attention.part{j}.weight" for i in range(500) for j in range(10)
    ]
    rows = table_of(
        with_history(names, lambda i, _: 1e-20 if i == 77 else 1.0, finding("vanishing", [names[77]]))
    )
    assert len(rows) <= 18 and max(map(len, rows)) <= 80
    (affected,) = (row for row in rows if row.startswith("!"))
    assert "7.attention.part7.weight" in affected and "1.0e-20" in affected


@seeded(60)
@given(
    st.lists(st.text("a1./[*", min_size=1, max_size=5), min_size=1, max_size=40, unique=True),
    st.lists(st.none() | st.floats(), min_size=1, max_size=9),
)
def test_any_history_can_be_shown(names, values):
    report = with_history(
        names,
        lambda index, step: values[(index + step) % len(values)],
        finding("exploding", names[::2], step=len(names)),
        loss=lambda step: values[step % len(values)],
    )
    assert max(map(len, table_of(report)), default=0) <= 80
    assert "nan" not in "".join(re.findall(r'(?:points|style)="[^"]*"', report.to_html()))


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


@pytest.mark.parametrize(
    ("stream", "platform", "environment", "styled"),
    [
        (Terminal, "linux", {}, True),
        (Terminal, "linux", {"NO_COLOR": ""}, True),
        (Terminal, "linux", {"NO_COLOR": "1", "FORCE_COLOR": "1"}, False),
        (Terminal, "linux", {"TERM": "dumb"}, False),
        (io.StringIO, "linux", {"FORCE_COLOR": "1"}, True),
        (Terminal, "win32", {}, False),
        (Terminal, "win32", {"WT_SESSION": "1"}, True),
    ],
)
def test_colour_where_it_is_shown_and_wanted(hostile, monkeypatch, stream, platform, environment, styled):
    file = stream()
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        patch.setattr(sys, "platform", platform)
        hostile.show(file)
    assert ("\x1b[1;31merror[" in file.getvalue()) == styled
    assert re.sub(r"\x1b\[[\d;]+m", "", file.getvalue()) == f"{hostile}\n"


def test_a_scripts_own_logger_needs_only_to_write_and_flush(hostile):
    written = []
    hostile.show(SimpleNamespace(write=written.append, flush=lambda: None))
    assert "".join(written) == f"{hostile}\n"


def test_a_windows_path_is_shortened_like_any_other():
    library = Location(r"C:\env\Lib\site-packages\zoo\net.py", 88)
    report = with_cut(["a"], ["b"], Location(r"C:\Users\me\train.py", 3, library=library)).report()
    assert r"inside zoo\net.py:88" in str(report) and "<small>train.py:3</small>" in report.to_html()


def test_a_command_stays_on_one_line_so_that_it_can_be_copied():
    command = f"`gradbridge run --trace-at 53 train.py {'--layers 12 ' * 8}`"
    lines = wrapped(f"hint: to get the line, repeat the run: {command}", indent=2)
    assert command in [line.text.strip() for line in lines]
