#!/usr/bin/env python3
"""The same as `fp4-moe bench`."""

import sys

from fp4_moe_plugin.cli import main

if __name__ == "__main__":
    main(["bench", *sys.argv[1:]])
