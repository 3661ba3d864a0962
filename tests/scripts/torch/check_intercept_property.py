"""intercept on a property should either route it or refuse. It must not turn it into a method."""

import sys

from gradbridge.plugin import intercept


class Array:
    T = property(lambda self: "transposed")


try:
    with intercept(Array, "T", lambda original, *args: original(*args)):
        seen = Array().T
except (TypeError, ValueError):
    sys.exit(0)
print(seen)
sys.exit(0 if seen == "transposed" else 1)
