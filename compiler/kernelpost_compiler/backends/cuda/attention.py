"""Chooses the template for an attention on a GPU with tensor cores.

Invariant: an attention with 16-bit float values that is computed on FMA units gets a note that says why.
"""

from kernelpost_compiler.analysis.attention import Attention
from kernelpost_compiler.analysis.contraction import get_narrow_source
from kernelpost_compiler.backends.cuda.attention_fragments import choose_probability_format
from kernelpost_compiler.backends.cuda.attention_sm80 import MAX_SHARED_BYTES, MmaAttention
from kernelpost_compiler.backends.cuda.attention_sm90 import WgmmaAttention, can_use_wgmma
from kernelpost_compiler.backends.cuda.matmul_sm80 import has_mma_sync
from kernelpost_compiler.backends.gpu.attention_fma import select_fma_attention
from kernelpost_compiler.ir.tensor import Program
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.attention import AttentionEmitter
from kernelpost_schemas.diagnostics import make_diagnostic


def select_tensor_core_attention(
    attention: Attention, program: Program, lowering: LoweringContext
) -> AttentionEmitter | None:
    has_tensor_cores = has_mma_sync(lowering.target) and lowering.target.shared_bytes >= MAX_SHARED_BYTES
    if not has_tensor_cores or lowering.f16 != "native" or lowering.options.precision == "strict":
        return None
    if probability_format := choose_probability_format(attention, program, lowering):
        template = WgmmaAttention if can_use_wgmma(attention, lowering) else MmaAttention
        return lambda group: template(group, lowering, attention, probability_format).emit()
    values, emit_with_fma = (
        get_narrow_source(attention.softmax.value),
        select_fma_attention(attention, program, lowering),
    )
    if not values or not emit_with_fma:
        return None

    def emit_with_note(group: Group) -> None:
        message = "this attention needs more range or precision than its values have, which keeps it off tensor cores"
        hint = f"round the queries, the keys and the probabilities first, as in `{values.dtype}(softmax(...))`"
        span = attention.softmax.product.span or attention.root.span
        lowering.notes.append(make_diagnostic("note", "tensor-cores-unused", message, span, hint))
        emit_with_fma(group)

    return emit_with_note
