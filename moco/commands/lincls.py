"""`moco lincls`, or `main_lincls.py`."""

from common.options import Given
from moco.lincls.setup import lincls


def run(given: Given) -> None:
    lincls(given)
