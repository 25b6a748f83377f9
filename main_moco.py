#!/usr/bin/env python
"""Pretrain an image encoder by momentum contrast. The same as `moco pretrain`."""

from moco import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("pretrain"))
