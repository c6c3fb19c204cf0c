"""The errors that are reported to the user without a traceback."""


class SetupError(Exception):
    """The command cannot run with this input or on this host. The message gives the reason; the exit status is 2."""


class NoWorkError(SetupError):
    """The stored run that `--resume` or `--failed` selects has finished, is in progress or has no failure.

    That run is still the command's result, so `latest` stays valid.
    """
