"""The table that opens a command's log."""

from common import dist


def log_row(topic: str, text: str) -> None:
    dist.rank_zero_info(f"{topic:<11}{text}", stacklevel=2)
