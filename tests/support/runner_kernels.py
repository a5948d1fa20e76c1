"""vLLM's interpreted runner kernels beside the CPU platform's stand-ins. Tests call these through `engine`."""

import copy
import inspect
from types import SimpleNamespace

import torch

REQUESTS = 6
LENGTH = 40


def _random_step(seed):
    """Tables for six requests and a batch of some of them: within their prompts, at their ends, and decoding."""
    torch.manual_seed(seed)

    def integers(low, high, *shape, dtype=torch.int32):
        return torch.randint(low, high, shape, dtype=dtype)

    def running_total(counts):
        return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()

    count = 1 + seed % REQUESTS
    rows = torch.randperm(REQUESTS)[:count].int()
    num_logits = integers(1, 4, count)
    new_tokens = num_logits + integers(0, 2, count) * integers(0, 6, count)
    computed = integers(0, 9, REQUESTS)
    return SimpleNamespace(
        count=count,
        rows=rows,
        starts=running_total(new_tokens),
        first_logits=running_total(num_logits),
        computed=computed,
        lengths=computed[rows] + new_tokens,
        prompts=integers(1, 12, REQUESTS),
        integers=integers,
    )


def _assert_same_effect(kernel, programs, stand_in, arguments, **constants):
    theirs, ours = copy.deepcopy(arguments), copy.deepcopy(arguments)
    kernel[(programs,)](*theirs, **constants)
    stand_in(*ours, **constants)
    pairs = [(a, b, c) for a, b, c in zip(theirs, ours, arguments, strict=True) if isinstance(a, torch.Tensor)]
    assert all(torch.equal(a, b) for a, b, _ in pairs), stand_in.__name__
    assert not all(torch.equal(a, before) for a, _, before in pairs)


def _original(module, name):
    """The platform may have replaced it in this process, so take it from a fresh copy of its module."""
    namespace = {"__name__": module.__name__, "__file__": module.__file__}
    exec(compile(inspect.getsource(module), module.__file__, "exec"), namespace)
    return namespace[name]


def compare_bookkeeping(seeds):
    from vllm.v1.worker.gpu import input_batch

    from fp4_moe_plugin.serving.vllm.cpu import bookkeeping

    positions, inputs, counts, update = (
        _original(input_batch, f"_{name}_kernel")
        for name in (
            "prepare_pos_seq_lens",
            "combine_sampled_and_draft_tokens",
            "get_num_sampled_and_rejected",
            "post_update",
        )
    )
    for seed in seeds:
        step = _random_step(seed)
        integers, count = step.integers, step.count
        last_tokens = integers(0, 9, REQUESTS, 1, dtype=torch.int64)
        drafts = integers(0, 9, REQUESTS, 2, dtype=torch.int64)

        arguments = [integers(0, 9, 64, dtype=torch.int64), integers(1, 9, REQUESTS + 2), step.rows, step.starts]
        arguments += [step.computed, REQUESTS + 2]
        _assert_same_effect(positions, count + 1, bookkeeping.write_positions, arguments, BLOCK_SIZE=4)

        arguments = [integers(10, 99, 64), step.rows, last_tokens, step.starts, step.lengths, step.prompts, drafts, 2]
        arguments += [step.first_logits, integers(70, 99, int(step.first_logits[-1]), dtype=torch.int64)]
        constants = {"BLOCK_SIZE": 4, "NUM_NEW_SAMPLED_TOKENS": 1}
        _assert_same_effect(inputs, count, bookkeeping.write_decoded_inputs, arguments, **constants)

        arguments = [integers(1, 3, count), integers(7, 9, count), step.lengths, step.first_logits, step.rows]
        arguments += [step.prompts]
        stand_in = bookkeeping.count_sampled_and_rejected
        constants = {"IS_SINGLE_TOKEN": bool(seed % 2)} if "IS_SINGLE_TOKEN" in counts.arg_names else {}  # from 0.36
        _assert_same_effect(counts, count, stand_in, arguments, **constants)

        rows = step.rows.clone()
        rows[1::3] = -1
        is_plain = seed % 4 < 2
        arguments = [rows, step.computed, last_tokens, None if is_plain else integers(0, 9, REQUESTS, 9), 9]
        arguments += [integers(0, 9, count, 3, dtype=torch.int64), 3, integers(0, 4, count), integers(0, 3, count)]
        arguments += [None if seed % 5 == 4 else step.starts, integers(0, 9, REQUESTS, LENGTH), LENGTH]
        arguments += [integers(0, 20, REQUESTS)]
        arguments += [None, None, 0] if is_plain else [integers(10, 99, count, 2, dtype=torch.int64), drafts, 2]
        _assert_same_effect(update, count, bookkeeping.record_step, arguments)


def compare_block_tables(seeds):
    import vllm.v1.worker.cpu.shm  # noqa: F401  # gives the runner's buffers their CPU forms
    from vllm.v1.worker.gpu import block_table

    from fp4_moe_plugin.serving.vllm.cpu import bookkeeping

    vllms = _original(block_table, "BlockTables")
    for seed in seeds:
        step = _random_step(seed)
        tables = vllms(
            [4, 8, 4], REQUESTS, 64, [5, 3, 5], torch.device("cpu"), slot_mapping_enabled=[True, True, False]
        )
        for row in range(REQUESTS):
            tables.append_block_ids(row, tuple(step.integers(1, 999, size).tolist() for size in (5, 3, 5)), True)
        tables.apply_staged_writes()
        positions = step.integers(0, 20, 64, dtype=torch.int64)
        rows = step.rows.clone()
        rows[2::3] = -1
        results = []
        for methods in (bookkeeping, vllms):
            for buffer in (*tables.input_block_tables, tables.slot_mappings):
                buffer.fill_(7)
            gathered = methods.gather_block_tables(tables, step.rows, min(step.count + 1, REQUESTS))
            slots = methods.compute_slot_mappings(tables, rows, step.starts, positions, 60)
            results.append([tensor.clone() for tensor in (*gathered, slots)])
        torch.testing.assert_close(*results, rtol=0, atol=0)


def compare_scores():
    from vllm.v1.worker.gpu.sample import gumbel, logprob

    from fp4_moe_plugin.serving.vllm.cpu import sampling

    torch.manual_seed(0)
    logits = (torch.randn(4, 1500) * 3).round()
    logits[1, ::2] = -torch.inf
    tokens = torch.randint(750, (4, 3)) * 2 + 1
    want = _original(logprob, "compute_token_logprobs")(logits, tokens)
    torch.testing.assert_close(sampling.compute_token_logprobs(logits, tokens), want)

    arguments = [torch.zeros(4, dtype=torch.int64), logits, 1500, tokens[:, 0].clone(), 1500]
    _assert_same_effect(_original(logprob, "_ranks_kernel"), 4, sampling.write_ranks, arguments, BLOCK_SIZE=1024)

    requests = torch.tensor([2, 0, 1, 2]), torch.tensor([0.0, 1.0, 0.7])
    theirs = logits.clone()
    gumbel.apply_temperature(theirs, *requests)
    sampling.apply_temperature(logits, *requests)
    assert torch.equal(logits, theirs)


def sample(logits, requests, temperatures, seeds, positions):
    from fp4_moe_plugin.serving.vllm.cpu import sampling

    arguments = map(torch.tensor, (requests, temperatures, seeds, positions))
    return sampling.sample(logits, *arguments, apply_temperature=False, is_drafting=False, use_fp64=False).tolist()
