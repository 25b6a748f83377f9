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


class Stopped(BaseException):
    """A signal ended the command. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.status = 128 + signal_number
