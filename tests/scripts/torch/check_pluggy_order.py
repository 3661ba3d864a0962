"""gradbridge_check and gradbridge_report should obey pluggy's tryfirst, trylast and wrapper."""

# process: own
import sys

import torch

import gradbridge
from gradbridge.plugin import hookimpl

calls = []


class First:
    @hookimpl(tryfirst=True)
    def gradbridge_report(self, report):
        calls.append("tryfirst")


class Last:
    @hookimpl(trylast=True)
    def gradbridge_report(self, report):
        calls.append("trylast")


class Wrapper:
    @hookimpl(wrapper=True)
    def gradbridge_report(self, report):
        calls.append("wrapper")
        return (yield)


for plugin in (First(), Last(), Wrapper()):
    gradbridge.register(plugin)
gradbridge.diagnose(lambda m: m(torch.ones(2)).sum(), torch.nn.Linear(2, 1))
print(calls)
sys.exit(calls != ["wrapper", "tryfirst", "trylast"])
