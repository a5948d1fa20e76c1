"""Runs in SGLang's environment: SGLang's model runner with no server, for a request on each line of its input.

SGLang takes long to import, and holds one model to a process. So this imports it once, and forks for each rank.
"""

import ast
import json
import multiprocessing
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file
from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.benchmark import model_batch  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402

from fp4_moe_plugin.errors import InputError  # noqa: E402
from fp4_moe_plugin.serving.sglang import conventions, takeover, weights  # noqa: E402, F401

PROMPT_LENGTH = 10
UNFILLED = 0xEE  # a byte that marks what no loader has written


def resolve(flags):
    server_args = prepare_server_args(["--host", "127.0.0.1", "--skip-tokenizer-init", *flags])
    server_args.resolve_once()
    return server_args


def load(server_args, rank):
    with mock.patch.object(model_batch, "get_tokenizer"):
        ports = SimpleNamespace(nccl_port=1)  # it only names the file in which the ranks meet
        return model_batch._load_rank_model(server_args, ports, rank, rank, set_cpu_affinity=False)[0]


def scores_of(runner, sequences):
    """The log-probability of each token after the prompt: the first from a prefill, the rest from decoding."""
    runner.clear()
    tokens = torch.tensor(sequences)
    prompts = tokens[:, :PROMPT_LENGTH].tolist()
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(len(prompts), PROMPT_LENGTH, prompts, 64)
    scores = []
    with mock.patch.object(runner.torch_runner, "sample"):  # it would overwrite the logits
        _, logits, batch = runner.extend(requests)
        for column in tokens[:, PROMPT_LENGTH:].T:
            scores.append(logits.float().log_softmax(-1).gather(1, column[:, None]))
            _, logits = runner.decode(column, batch)
    return torch.cat(scores, 1).tolist()


def methods_of(model):
    """By module, the class of its quantization method."""
    methods = {name: getattr(module, "quant_method", None) for name, module in model.named_modules()}
    return {name: type(own).__name__ for name, own in methods.items() if own is not None}


def score(server_args, rank, sequences, updates=(), as_on_cuda=None):
    """Scores before and after each update, which is a folder, or a file of tensors.

    as_on_cuda: the module of a model's code, which then takes its CUDA branch when it runs, as does the plugin.
    """
    runner = load(server_args, rank)
    model = runner.torch_runner.model
    if as_on_cuda:
        pkgutil.resolve_name(as_on_cuda)._is_cuda = True
        for block in model.modules():
            if hasattr(block, "experts"):
                block.experts.quant_method.join_block(block, is_cuda=True)
    scores = [scores_of(runner, sequences)]
    for update in updates:
        updater = runner.torch_runner.weight_updater
        if Path(update).is_dir():
            succeeded, message = updater.update_weights_from_disk(update, "auto")
        else:
            succeeded, message = updater.update_weights_from_tensor(list(load_file(update).items()))
        assert succeeded, message
        scores.append(scores_of(runner, sequences))
    experts = [module.fp4_experts.extra_repr() for module in model.modules() if hasattr(module, "fp4_experts")]
    return {"scores": scores, "methods": methods_of(model), "experts": experts}


def load_as_on_a_gpu(server_args, rank):
    """Loads the weights into SGLang's own methods for the checkpoint, and stops before those need their kernels."""
    from sglang.srt.layers.quantization import modelopt_quant, mxfp4
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.model_loader.loader import DefaultModelLoader

    class LoadedError(Exception):
        pass

    def load_and_stop(model, tensors, _device):
        parameters = {name: tensor.data for name, tensor in model.named_parameters() if tensor.numel()}
        for tensor in parameters.values():
            tensor.view(-1).view(torch.uint8).fill_(UNFILLED)
        DefaultModelLoader.load_weights_only(model, tensors, _device)
        unfilled = [name for name, tensor in parameters.items() if has_an_unfilled_row(tensor)]
        raise LoadedError({"methods": methods_of(model), "unfilled": unfilled})

    takeover.is_switched_on = lambda: False
    takeover.current_platform = SimpleNamespace(is_cuda=lambda: True)
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    modelopt_quant.get_platform = lambda: mock.Mock(is_blackwell=True)
    modelopt_quant.ModelOptNvFp4FusedMoEMethod.create_moe_runner = lambda *_: None
    compressed_tensors.CompressedTensorsFusedMoEMethod.create_moe_runner = lambda *_: None
    mxfp4.Mxfp4MoEMethod.create_moe_runner = lambda *_: None
    DefaultModelLoader.load_weights_and_postprocess = staticmethod(load_and_stop)
    try:
        load(server_args, rank)
    except LoadedError as loaded:
        return loaded.args[0]
    raise AssertionError("the load did not stop")


def has_an_unfilled_row(tensor):
    row_bytes = tensor.itemsize * (tensor.shape[-1] if tensor.ndim else 1)
    return bool((tensor.view(-1).view(torch.uint8).view(-1, row_bytes) == UNFILLED).all(1).any())


def blocks_that_scale_off_cuda(server_args, rank):
    """From SGLang's source: the classes that give their experts a factor, and use it under `not _is_cuda` too.

    Then the plugin's list of those.
    """
    blocks = []
    for path in Path(model_batch.__file__).parents[1].glob("srt/models/**/*.py"):
        source = path.read_text()
        classes = ast.parse(source).body if "routed_scaling_factor" in source else []
        for block in (node for node in classes if isinstance(node, ast.ClassDef)):
            calls = [{word.arg for word in node.keywords} for node in ast.walk(block) if isinstance(node, ast.Call)]
            branches = [node for node in ast.walk(block) if isinstance(node, ast.If)]
            off_cuda = [branch.body[0] for branch in branches if "not _is_cuda" in ast.unparse(branch.test)]
            passes_it_on = any({"intermediate_size", "routed_scaling_factor"} <= words for words in calls)
            if passes_it_on and any("routed_scaling_factor" in ast.unparse(line) for line in off_cuda):
                blocks.append(block.name)
    return blocks, conventions.BLOCKS_THAT_SCALE_OFF_CUDA


def resolved(server_args, rank, fields):
    from sglang.srt.arg_groups.overrides import resolving_view

    return {field: getattr(resolving_view(server_args), field) for field in fields}


def run_ranks(function, flags, **arguments):
    """Rank 0's result. The other ranks are forked from this process."""
    server_args = resolve(flags)
    for rank in range(1, server_args.tp_size):
        multiprocessing.get_context("fork").Process(target=function, args=(server_args, rank), kwargs=arguments).start()
    return function(server_args, 0, **arguments)


def answer(request):
    try:
        return {"result": run_ranks(globals()[request.pop("function")], **request)}
    except InputError as error:
        return {"refusal": str(error)}
    except BaseException:
        return {"failure": traceback.format_exc()}
    finally:
        for rank in multiprocessing.active_children():
            rank.kill()


if __name__ == "__main__":
    replies = os.fdopen(int(sys.argv[1]), "w")
    for line in sys.stdin:
        if os.fork() == 0:
            print(json.dumps(answer(json.loads(line))), file=replies, flush=True)
            os._exit(0)
        if status := os.wait()[1]:
            print(json.dumps({"failure": f"the process ended with status {status}"}), file=replies, flush=True)
