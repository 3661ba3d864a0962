"""Whichever of Theano-PyMC and PyTensor is installed, set up to need no compiler."""

import importlib
import importlib.util
import os
import warnings

# Subprocesses inherit these.
# Without a compiler, Theano takes exponential time over a long chain of fused operations.
os.environ.setdefault("THEANO_FLAGS", "cxx=,blas__ldflags=,optimizer_excluding=fusion")
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=,linker=vm")

NAME = "theano" if importlib.util.find_spec("theano") else "pytensor"
library = importlib.import_module(NAME)
tt = importlib.import_module(f"{NAME}.tensor")
sparse = importlib.import_module(f"{NAME}.sparse")
gradient = importlib.import_module(f"{NAME}.gradient")
ifelse = importlib.import_module(f"{NAME}.ifelse").ifelse
until = importlib.import_module(f"{NAME}.scan.utils").until
Apply = importlib.import_module(f"{NAME}.graph.basic").Apply
Op = importlib.import_module(f"{NAME}.graph.op").Op
OpFromGraph = importlib.import_module(f"{NAME}.compile.builders").OpFromGraph
RandomStream = importlib.import_module(f"{NAME}.tensor.random.utils").RandomStream
as_op = getattr(library, "wrap_py", None) or importlib.import_module(f"{NAME}.compile.ops").as_op
sigmoid = getattr(tt, "sigmoid", None) or tt.nnet.sigmoid
softmax = tt.nnet.softmax if NAME == "theano" else lambda scores: tt.special.softmax(scores, axis=-1)


def stream(seed=0):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return RandomStream(seed)
