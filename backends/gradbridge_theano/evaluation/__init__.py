"""Running a symbolic graph op by op, forwards and backwards, without a compiler."""
