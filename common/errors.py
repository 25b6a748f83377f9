"""The ways a command ends early. Each is shown as one line, and carries the exit status."""

import signal


class CommandError(Exception):
    """An ending whose message says all there is to say, so no traceback is shown."""

    status = 1


class UsageError(CommandError):
    """Bad usage or input, found before any work was done."""

    status = 2


class RunError(CommandError):
    """A run that began and can't go on."""


class LostPeerError(RunError):
    """Another rank died or hangs: a consequence, where that rank's own ending is the cause."""


class Stopped(SystemExit):
    """A signal ended the command. Uncaught, it ends a program quietly, with the signal's exit status."""

    def __init__(self, signal_number: int) -> None:
        self.status, self.signal = 128 + signal_number, signal.Signals(signal_number)
        super().__init__(self.status)
