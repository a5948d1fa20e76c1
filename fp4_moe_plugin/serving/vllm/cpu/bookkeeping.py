"""The model runner's bookkeeping of every step, in NumPy. Interpreted, it takes as long as a small model.

Each function has the arguments of the kernel or method that it stands in for. `idx_mapping` gives, for each request
of the batch, its row in the runner's tables, and `query_start_loc` where its tokens begin in the batch.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu import block_table, input_batch

from fp4_moe_plugin.serving.vllm.cpu.stand_in import StandIn


def _requests(idx_mapping: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's row, and the start and end of its tokens."""
    starts = query_start_loc.tolist()
    return zip(idx_mapping.tolist(), starts, starts[1:], strict=False)


def write_positions(
    positions: Tensor,
    seq_lens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    _max_num_reqs: int,
    **_: int,
) -> None:
    """Each token's position in its request, and each request's length once this step is done."""
    lengths = seq_lens.numpy()
    lengths[:] = 0
    for index, (row, start, end) in enumerate(_requests(idx_mapping, query_start_loc)):
        computed = num_computed_tokens.numpy()[row]
        lengths[index] = computed + end - start
        positions.numpy()[start:end] = np.arange(computed, lengths[index])


def write_decoded_inputs(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    _stride: int,
    cu_num_logits: Tensor,
    logits_indices: Tensor,
    NUM_NEW_SAMPLED_TOKENS: int,
    **_: int,
) -> None:
    """Past its prompt, a request's inputs are its last sampled token and then any drafts. Those get logits."""
    inputs = input_ids.numpy()
    first_logits = cu_num_logits.tolist()
    for index, (row, _start, end) in enumerate(_requests(idx_mapping, query_start_loc)):
        count = first_logits[index + 1] - first_logits[index]
        logits_indices.numpy()[first_logits[index] : first_logits[index + 1]] = np.arange(end - count, end)
        past_prompt = seq_lens.numpy()[index] - prefill_len.numpy()[row]
        if past_prompt <= 0:
            continue
        if NUM_NEW_SAMPLED_TOKENS and past_prompt >= count:
            inputs[end - count] = last_sampled_tokens.numpy().flat[row]
        drafts = count - NUM_NEW_SAMPLED_TOKENS
        if drafts > 0:
            inputs[end - drafts : end] = draft_tokens.numpy()[row, :drafts]


def count_sampled_and_rejected(
    num_sampled: Tensor,
    num_rejected: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    IS_SINGLE_TOKEN: bool = False,
) -> None:
    """Both are zero for a request that is still within its prompt."""
    count = len(idx_mapping)
    is_decoding = seq_lens.numpy()[:count] >= prefill_len.numpy()[idx_mapping.numpy()]
    sampled = num_sampled.numpy()[:count]
    if IS_SINGLE_TOKEN:
        sampled[:] = 1
    sampled[~is_decoding] = 0
    num_logits = np.diff(cu_num_logits.numpy()[: count + 1])
    num_rejected.numpy()[:count] = np.where(is_decoding, num_logits - sampled, 0)


def record_step(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    _counts_stride: int,
    sampled_tokens: Tensor,
    _sampled_stride: int,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    _ids_stride: int,
    total_len: Tensor,
    draft_tokens: Tensor | None,
    draft_tokens_out: Tensor | None,
    _num_draft_tokens: int,
    **_: int,
) -> None:
    """Append each request's new tokens to its history."""
    totals = total_len.numpy()
    for index, row in enumerate(idx_mapping.tolist()):
        if row < 0:
            continue
        if draft_tokens is not None and draft_tokens_out is not None:
            draft_tokens_out[row] = draft_tokens[index]
        for token in sampled_tokens.numpy()[index, : num_sampled.numpy()[index]]:
            last_sampled_tokens.numpy().flat[row] = token
            all_token_ids.numpy()[row, totals[row]] = token
            totals[row] += 1
            if output_bin_counts is not None:
                output_bin_counts.numpy()[row, token] += 1
        scheduled = 0 if query_start_loc is None else np.diff(query_start_loc.numpy())[index]
        num_computed_tokens.numpy()[row] += scheduled - num_rejected.numpy()[index]


def gather_block_tables(
    self: Any,
    idx_mapping: Tensor,
    num_reqs_padded: int,
    out: tuple[Tensor, ...] | None = None,
    out_ptrs: Tensor | None = None,
    num_computed_tokens: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """For each cache group, int32 [requests, blocks]: the block tables in the batch's order.

    Blocks behind a sliding window are left in, since this platform's attention never reads them.
    """
    out = tuple(self.input_block_tables) if out is None else out
    count = len(idx_mapping)
    for table, gathered in zip(self.block_tables, out, strict=True):
        gathered.numpy()[:count] = table.gpu.numpy()[idx_mapping.numpy()]
        gathered.numpy()[count:num_reqs_padded] = 0
    return tuple(gathered[:num_reqs_padded] for gathered in out)


def compute_slot_mappings(
    self: Any,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    num_tokens_padded: int,
    out: Tensor | None = None,
) -> Tensor:
    """[cache groups, tokens]: where each token's keys and values go."""
    assert self.cp_size == 1, "the CPU platform has no context parallelism"
    out = self.slot_mappings if out is None else out
    slots = out.numpy()
    slots[:] = block_table.PAD_SLOT_ID
    for group, (table, size) in enumerate(zip(self.block_tables, self.block_sizes, strict=True)):
        for row, start, end in _requests(idx_mapping, query_start_loc):
            if row >= 0 and self._slot_mapping_enabled[group]:
                block, offset = np.divmod(positions.numpy()[start:end], size)
                slots[group, start:end] = table.gpu.numpy()[row, block].astype(np.int64) * size + offset
    return out[:, :num_tokens_padded]


def install() -> None:
    input_batch._prepare_pos_seq_lens_kernel = StandIn(write_positions)
    input_batch._combine_sampled_and_draft_tokens_kernel = StandIn(write_decoded_inputs)
    input_batch._get_num_sampled_and_rejected_kernel = StandIn(count_sampled_and_rejected)
    input_batch._post_update_kernel = StandIn(record_step)
    block_table.BlockTables.gather_block_tables = gather_block_tables
    block_table.BlockTables.compute_slot_mappings = compute_slot_mappings
