"""The table that opens a command's log."""

from common import dist
from common.console import as_text


def log_row(topic: str, text: str) -> None:
    dist.rank_zero_info(f"{topic:<11}{as_text(text)}", stacklevel=2)
