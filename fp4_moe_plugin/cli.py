"""The `fp4-moe` command. Each subcommand imports what it needs, so that `--help` is quick."""

import io
import json
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option
from typer.core import TyperArgument, TyperOption

from fp4_moe_plugin.choices import AUTO, OPEN_OPTIONS, OPTIONS, SCALE_RULES
from fp4_moe_plugin.errors import InputError, printable


def _options_help() -> str:
    """The plugin's options, for the end of a help page. Typer does not rewrap a paragraph that begins with \\b."""
    paragraphs = [
        [
            f"The plugin's options, each {AUTO} by default, go to the server as in",
            """  --additional-config '{"fp4_moe": {"activations": "nvfp4"}}'""",
        ]
    ]
    for option, values in (OPTIONS | OPEN_OPTIONS).items():
        paragraphs.append([f"{option}:", *(f"  {value:14}{meaning}" for value, meaning in values.items())])
    rules = [f"  {format:14}{', '.join(names)}" for format, names in SCALE_RULES.items()]
    paragraphs.append(["Scale rules, default first, which follow activations as in nvfp4:search:", *rules])
    return "\n\n".join("\n".join(["\b", *lines]) for lines in paragraphs)


_ACTIVATIONS = ", ".join(OPTIONS["activations"])

app = typer.Typer(
    help="Serve, convert and measure mixture-of-experts models with 4-bit experts.",
    epilog=_options_help(),
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# By command, the options that take several values in a row.
_LISTS = {
    "convert": ["--ignore"],
    "bench": ["--shape", "--activations", "--peers", "--tokens"],
    "eval": ["--activations", "--tasks"],
}

AsJson = Annotated[bool, Option("--json", help="Print the results as JSON, one object a line.")]
Plot = Annotated[Path | None, Option(help="Also draw the results in this .png, .svg or .pdf file.")]
TextFields = Annotated[
    list[str] | None, Option(help="A field of the text's records to use; repeat it for more. Default: all with text.")
]
Model = Annotated[str, Argument(help="A folder or a Hugging Face name.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fp4-moe {version('fp4-moe-plugin')}")
        raise typer.Exit


@app.callback()
def _common_options(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    pass


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, epilog=_options_help())
def serve(
    context: typer.Context,
    engine: Annotated[Literal["vllm", "sglang"], Option(help="The server to run.")] = "vllm",
) -> None:
    """Serve a model: fp4-moe serve MODEL [any flags of vllm serve, or of sglang serve].

    It runs the engine with --quantization fp4_moe; with no GPU, on the CPU.
    """
    if not context.args:
        raise InputError(f"Give a model: fp4-moe serve MODEL [any flags of {engine} serve].")
    if engine == "sglang":
        from fp4_moe_plugin.serving.sglang.command import serve
    else:
        from fp4_moe_plugin.serving.vllm.command import serve
    serve(context.args)


@app.command()
def convert(
    source: Model,
    dest: Annotated[Path, Argument(help="A new folder, or that of an unfinished run of this command.")],
    format: Annotated[Literal["nvfp4", "mxfp4"] | None, Option(help="Default: nvfp4; for gpt-oss, mxfp4.")] = None,
    method: Annotated[
        Literal["rtn", "search", "gptq"] | None,
        Option(help="Default: search; with text, gptq. With none, gptq has the model write its own."),
    ] = None,
    calibration: Annotated[Path | None, Option(help="Text: plain, JSON Lines, JSON, CSV or Parquet.")] = None,
    calibration_tokens: Annotated[int, Option(min=32, max=2**20, help="How much to use, or to write.")] = 32768,
    text_field: TextFields = None,
    activations: Annotated[
        str, Option(help=f"The format to declare: {_ACTIVATIONS}. auto is bf16; for NVFP4 with text, nvfp4.")
    ] = "auto",
    size: Annotated[
        str | None, Option(help="The most that the weights may take, such as 1.1GB. Layers get FP4, FP8 or 16 bits.")
    ] = None,
    dialect: Annotated[
        Literal["compressed-tensors", "modelopt"], Option(help="Whose config and tensor names to write.")
    ] = "compressed-tensors",
    ignore: Annotated[list[str] | None, Option(help="Expert layers to keep: names, globs or re:PATTERN.")] = None,
    as_json: AsJson = False,
) -> None:
    """Quantize the routed experts of a BF16, FP16, FP32 or FP8 model to four bits."""
    from fp4_moe_plugin.checkpoint.config import is_gpt_oss
    from fp4_moe_plugin.checkpoint.files import Checkpoint
    from fp4_moe_plugin.convert.allocation import parse_size
    from fp4_moe_plugin.convert.conversion import Conversion
    from fp4_moe_plugin.convert.inventory import fetch_side_weights
    from fp4_moe_plugin.convert.report import summary_json, summary_lines
    from fp4_moe_plugin.convert.settings import Settings
    from fp4_moe_plugin.display import results_stream

    checkpoint = Checkpoint(source)
    if format is None:
        format = "mxfp4" if is_gpt_oss(checkpoint.config) and dialect != "modelopt" else "nvfp4"
    if method is None:
        method = "gptq" if calibration else "search"
    settings = Settings(
        format=format,
        method=method,
        dialect=dialect,
        ignore=tuple(ignore or ()),
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        text_fields=tuple(text_field or ()),
        asked_activations=activations,
        size=None if size is None else parse_size(size),
    )
    with results_stream() as results:
        if not Path(source).expanduser().is_dir():
            fetch_side_weights(source, checkpoint.folder)
        conversion = Conversion(checkpoint, settings)
        try:
            summary = conversion.run(dest)
        except OSError as error:
            raise InputError(
                f"The conversion stopped: {error}. Once that is mended, the same command resumes."
            ) from None
        if as_json:
            print(json.dumps(summary_json(summary, conversion.settings)), file=results)
        else:
            print(*map(printable, summary_lines(summary, conversion.settings)), sep="\n", file=results)


@app.command("eval")
def evaluate(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Folders or Hugging Face names.")],
    text: Annotated[Path | None, Option(help="Text to predict: plain, JSON Lines, JSON, CSV or Parquet.")] = None,
    text_field: TextFields = None,
    reference: Annotated[str | None, Option(help="Default: the same weights under bf16 activations.")] = None,
    tokens: Annotated[int | None, Option(min=2, help="How many to predict. Default: up to 4096.")] = None,
    activations: Annotated[list[str] | None, Option(help=f"Formats to compare: {_ACTIVATIONS}. Default: auto.")] = None,
    by_layer: Annotated[bool, Option("--by-layer", help="Also show which layers and tokens lose the most.")] = False,
    max_kl: Annotated[float | None, Option(help="Exit with status 1 if any KL is above this.")] = None,
    server: Annotated[str | None, Option(help="The URL of a running server, for --tasks.")] = None,
    tasks: Annotated[list[str] | None, Option(help="lm-eval names, YAML task files or files of questions.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Samples of each task.")] = None,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Measure how far models are from their reference on --text, or score a --server on --tasks."""
    from fp4_moe_plugin.evaluate.command import evaluate_tasks, evaluate_text

    has_text_options = any([text, text_field, reference, tokens, activations, by_layer, max_kl is not None])
    if text and not (server or tasks or limit):
        evaluate_text(
            models,
            reference=reference,
            path=text,
            fields=text_field or (),
            tokens=tokens,
            activations=activations or (),
            by_layer=by_layer,
            max_kl=max_kl,
            as_json=as_json,
            plot=plot,
        )
    elif server and tasks and len(models) == 1 and not has_text_options:
        names = []
        for entry in tasks:
            names += [entry] if Path(entry).is_file() else entry.split(",")
        evaluate_tasks(models[0], server=server, tasks=names, limit=limit, as_json=as_json, plot=plot)
    else:
        raise InputError(
            "Give either --text FILE (with --reference, --text-field, --tokens, --activations, --by-layer, --max-kl), "
            "or one model, --server URL and --tasks (with --limit)."
        )


@app.command()
def check(
    model: Model,
    gpu_memory: Annotated[
        float | None, Option(metavar="GIB", help="Say how many host layers such a GPU needs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Report what a model holds, how it would run, and what is wrong with it."""
    from fp4_moe_plugin.check import check_model, report_lines
    from fp4_moe_plugin.checkpoint.findings import first_of
    from fp4_moe_plugin.display import results_stream

    with results_stream() as results:
        report = check_model(model, gpu_memory)
        if as_json:
            print(json.dumps(asdict(report)), file=results)
        else:
            print(*map(printable, report_lines(report)), sep="\n", file=results)
    if report.problems and as_json:
        raise InputError(f"this model cannot be served as it is: {first_of(report.problems)}")
    if report.problems:
        raise InputError("\n  ".join(["this model cannot be served as it is:", *report.problems]))


@app.command()
def bench(
    shape: Annotated[list[str] | None, Option(help="Names such as qwen3-30b, or H,I,E,K.")] = None,
    weights: Annotated[Literal["nvfp4", "mxfp4"] | None, Option(help="Default: the shape's own.")] = None,
    activations: Annotated[list[str] | None, Option(help="Default: fp8 bf16 nvfp4; on a CPU, bf16 nvfp4.")] = None,
    tokens: Annotated[list[int] | None, Option(help="Batch sizes.")] = None,
    routing: Annotated[Literal["even", "skewed"], Option(help="How tokens spread over the experts.")] = "even",
    peers: Annotated[list[str] | None, Option(help="vLLM's --moe-backend names; on a CPU, llama.cpp.")] = None,
    llama_cpp: Annotated[Path | None, Option(envvar="GGML_LIB", help="The folder of llama.cpp's libraries.")] = None,
    wire: Annotated[bool, Option("--wire", help="Time quantizing and packing tokens, instead of the layer.")] = False,
    gemm: Annotated[str, Option(help="The plugin's option of that name.")] = AUTO,
    tiles: Annotated[str, Option(metavar="FILE", help="Time the plugin on tuned tiles.")] = AUTO,
    tune: Annotated[Path | None, Option(metavar="FILE", help="Find the fastest tiles on this GPU instead.")] = None,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Time the plugin's MoE layer beside vLLM's own, or on a CPU beside llama.cpp's."""
    from fp4_moe_plugin.bench.command import bench, tune_tiles

    if tune is not None:
        if peers or wire or plot or as_json or tiles != AUTO:
            raise InputError("--tune writes its own file. Drop --peers, --wire, --tiles, --json and --plot.")
        tune_tiles(
            tune,
            shapes=shape or (),
            weights=weights,
            activations=activations or (),
            tokens=tokens or (),
            skewed=routing == "skewed",
            gemm=gemm,
        )
        return
    bench(
        shapes=shape or (),
        weights=weights,
        activations=activations or (),
        peers=peers or (),
        llama_cpp=llama_cpp,
        tokens=tokens or (),
        skewed=routing == "skewed",
        wire=wire,
        options={"gemm": gemm, "tiles": tiles},
        as_json=as_json,
        plot=plot,
    )


def _spread_lists(arguments: list[str]) -> list[str]:
    """`--tokens 1 4` becomes `--tokens 1 --tokens 4`, the only form of a list that Typer takes.

    A list leaves its last words to the command's own arguments if they need them, as in `--ignore X SOURCE DEST`.
    """
    lists = _LISTS.get(arguments[0])
    if not lists:
        return arguments
    parameters = typer.main.get_group(app).commands[arguments[0]].params
    options = [parameter for parameter in parameters if isinstance(parameter, TyperOption)]
    takes_value = {name for option in options if not option.is_flag for name in option.opts}
    arguments_lacking = sum(isinstance(parameter, TyperArgument) for parameter in parameters)
    further_values: list[tuple[int, str]] = []  # each one's place, and its list's flag
    flag = None
    for place, word in enumerate(arguments[1:], 1):
        if arguments[place - 1] in takes_value:
            continue
        if word.startswith("--"):
            flag = word if word in lists else None
        elif flag:
            further_values.append((place, flag))
        else:
            arguments_lacking -= 1
    if arguments_lacking > 0:
        further_values = further_values[:-arguments_lacking]
    spread = list(arguments)
    for place, flag in reversed(further_values):
        spread.insert(place, flag)
    return spread


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not fit the locale's encoding
    try:
        sys.exit(app(_spread_lists(arguments or ["--help"]), prog_name="fp4-moe", standalone_mode=False))
    except typer.TyperException as error:
        message = " ".join(error.format_message().split())
        print(printable(f"fp4-moe: {message} (see --help)"), file=sys.stderr)
        sys.exit(error.exit_code)
    except (InputError, OSError) as error:
        sys.exit(printable(f"fp4-moe: {error}"))
