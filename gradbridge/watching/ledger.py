"""The ledger of a watched run."""


class Ledger:
    pass
