"""Checking a model's folder before an engine starts. The engine would meet a fault late, and bury it in its log."""

from fp4_moe_plugin.checkpoint.config import declaration_of
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.families import why_unservable
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.errors import InputError, LayoutError
from fp4_moe_plugin.loading.load import check_experts

_MOST_BYTES_READ = 8 * 2**30  # the values of a larger model are checked only as it loads


def require_servable(config: Json) -> None:
    """Refuses a family whose experts the plugin cannot take over. `config` is a config.json."""
    if reason := why_unservable(config):
        raise InputError(f"{reason}. Serve it without fp4_moe.")


def check_folder(folder: str) -> None:
    """Raises an `InputError` that names what is missing, misshapen or not finite."""
    checkpoint = Checkpoint(folder)
    declaration = declaration_of(checkpoint.config, checkpoint.quantization)
    require_servable(checkpoint.config)

    from fp4_moe_plugin.audit import Audit, refuse  # Transformers takes seconds to import

    try:
        audit = Audit(checkpoint)
    except LayoutError:  # the engine's code for the model may still hand the experts over one by one
        return
    problems = audit.shapes().problems + audit.surplus_layers() + audit.declarations().problems
    if sum(tensor.nbytes for tensor in checkpoint.tensors.values()) <= _MOST_BYTES_READ:
        problems += audit.non_finite()
        for layer in audit.stored_layers:
            is_served = layer.is_packed or declaration.dialect is None
            if is_served and not layer.is_draft:
                problems += check_experts(checkpoint, declaration, layer).problems()
    refuse(problems or audit.faults_of_experts())
