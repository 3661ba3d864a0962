"""A check's finding, built as docs/plugins.md builds it, should show which parameters it is about."""

# process: own
import io
import sys

import torch

import gradbridge


class Exploding:
    @gradbridge.hookimpl
    def gradbridge_check(self, report):
        names = [v.name for v in report.parameters if v.gradient and v.gradient.norm > 1e3]
        if names:
            yield gradbridge.Finding("exploding", "warning", "the gradient is very large", parameters=names)


gradbridge.register(Exploding())
params = {name: torch.ones(2, requires_grad=True) for name in ("calm", "wild")}
report = gradbridge.diagnose(lambda p: p["calm"].sum() + 1e6 * p["wild"].sum(), params)
text = io.StringIO()
report.show(text)
print(text.getvalue())
block = next(part for part in text.getvalue().split("\n\n") if "[exploding]" in part)
sys.exit(0 if "wild" in block else 1)
