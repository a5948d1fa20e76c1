"""The `fp4-moe` command. Each subcommand imports what it needs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from fp4_moe_plugin.errors import InputError

app = typer.Typer(
    help="Serve, convert and measure mixture-of-experts models with 4-bit experts.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_LISTS = {
    "convert": ["--ignore"],
    "bench": ["--shape", "--activations", "--peers", "--tokens"],
    "eval": ["--activations", "--tasks"],
}

Json = Annotated[bool, Option("--json", help="Print one JSON object a line.")]
Plot = Annotated[Path | None, Option(help="Also draw the results in this .png, .svg or .pdf file.")]
Model = Annotated[str, Argument(help="A folder or a Hugging Face name.")]


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, no_args_is_help=True)
def serve(context: typer.Context) -> None:
    """Serve a model: fp4-moe serve MODEL [any flags of vllm serve].

    It runs vllm serve with --quantization fp4_moe; with no GPU, on the CPU.
    """
    from fp4_moe_plugin.serving.command import serve

    serve(context.args)


@app.command()
def convert(
    source: Model,
    dest: Annotated[Path, Argument(help="A new folder, or that of an unfinished run of this command.")],
    format: Annotated[Literal["nvfp4", "mxfp4"] | None, Option(help="Default: nvfp4; for gpt-oss, mxfp4.")] = None,
    method: Annotated[Literal["rtn", "search"] | None, Option(help="Default: search.")] = None,
    dialect: Annotated[Literal["compressed-tensors", "modelopt"], Option()] = "compressed-tensors",
    ignore: Annotated[list[str] | None, Option(help="Expert layers to keep: names, globs or re:PATTERN.")] = None,
) -> None:
    """Quantize the routed experts of a BF16, FP16, FP32 or FP8 model to four bits."""
    from fp4_moe_plugin.checkpoint.config import is_gpt_oss
    from fp4_moe_plugin.checkpoint.files import Checkpoint
    from fp4_moe_plugin.convert.conversion import Conversion
    from fp4_moe_plugin.convert.report import summary_lines
    from fp4_moe_plugin.convert.settings import Settings
    from fp4_moe_plugin.display import progress_bar

    checkpoint = Checkpoint(source)
    format = format or ("mxfp4" if is_gpt_oss(checkpoint.config) and dialect != "modelopt" else "nvfp4")
    conversion = Conversion(checkpoint, Settings(format, method or "search", dialect, tuple(ignore or ())))
    try:
        with progress_bar("Converting", conversion.total_bytes) as advance:
            summary = conversion.run(dest, advance)
    except OSError as error:
        raise InputError(f"The conversion stopped: {error}. Once that is mended, the same command resumes.") from None
    print(*summary_lines(summary, conversion.settings), sep="\n")


@app.command()
def bench(
    shape: Annotated[list[str] | None, Option(help="Names such as qwen3-30b, or H,I,E,K.")] = None,
    weights: Annotated[Literal["nvfp4", "mxfp4"] | None, Option(help="Default: the shape's own.")] = None,
    activations: Annotated[list[str] | None, Option(help="Default: fp8 bf16 nvfp4.")] = None,
    tokens: Annotated[list[int] | None, Option(help="Batch sizes.")] = None,
    routing: Annotated[Literal["even", "skewed"], Option()] = "even",
    peers: Annotated[list[str] | None, Option(help="vLLM's --moe-backend names to time besides auto.")] = None,
    wire: Annotated[bool, Option("--wire", help="Time quantizing and packing tokens, instead of the layer.")] = False,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Time the plugin's MoE layer beside vLLM's own."""
    from fp4_moe_plugin.bench.command import bench

    bench(
        shapes=shape or (), weights=weights, activations=activations or (), peers=peers or (), tokens=tokens or (),
        skewed=routing == "skewed", wire=wire, as_json=json, plot=plot,
    )  # fmt: skip


def _spread_lists(arguments: list[str]) -> list[str]:
    """`--tokens 1 4` becomes `--tokens 1 --tokens 4`, the only form of a list that Typer takes."""
    lists = _LISTS.get(arguments[0] if arguments else "", [])
    spread: list[str] = []
    flag = None
    for argument in arguments:
        if argument.startswith("--"):
            flag = argument if argument in lists else None
        elif flag and spread[-1] != flag:
            spread.append(flag)
        spread.append(argument)
    return spread


def main(arguments: list[str] | None = None) -> None:
    try:
        app(_spread_lists(sys.argv[1:] if arguments is None else arguments), prog_name="fp4-moe")
    except (InputError, OSError) as error:
        sys.exit(f"fp4-moe: {error}")
