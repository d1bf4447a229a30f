"""How a stage says that it cannot take a program."""


class Declined(NotImplementedError):
    """The message is the reason, worded to follow "because"."""


class TooWide(Declined):
    """It is too much for one thread, but a group of threads may take it."""
