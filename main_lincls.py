#!/usr/bin/env python
"""Evaluate a pretrained backbone with a linear classifier. The same as `moco lincls`."""

from moco import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("lincls"))
