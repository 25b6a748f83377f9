#!/usr/bin/env python
"""Pretrain an image encoder by momentum contrast. The same as `moco pretrain`."""

from moco.pretrain.setup import main

if __name__ == "__main__":
    raise SystemExit(main())
