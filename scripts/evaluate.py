#!/usr/bin/env python3
"""The same as `fp4-moe eval`."""

import sys

from fp4_moe_plugin.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
