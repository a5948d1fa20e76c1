"""`sglang serve`, but a refused flag gets one line and no traceback."""

import sys

from fp4_moe_plugin.errors import InputError


def main() -> None:
    from sglang.cli.serve import serve

    try:
        serve(None, ["--model-type", "llm", *sys.argv[1:]])
    except InputError as error:
        sys.exit(f"fp4-moe: {error}")


if __name__ == "__main__":
    main()
