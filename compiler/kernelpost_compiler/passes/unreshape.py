"""Computes a reshaped output in its shape before the reshape, so that no index needs a division.

Invariant: the output's bytes are unchanged. The plan reports its declared shape.
"""

from dataclasses import replace
from itertools import combinations

from kernelpost_compiler.ir.access import get_non_unit_axes
from kernelpost_compiler.ir.exprs import index, make_unique_name
from kernelpost_compiler.ir.poly import Opaque, Poly, flatten_index, make_opaque, multiply_polys
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Expr, Index, Program, Scan, Scatter, Stage
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads, iter_nodes, rewrite_bottom_up
from kernelpost_compiler.passes.simplify import fold_small_sizes


def unreshape_outputs(program: Program) -> Program:
    """Compute each reshaped output that no stage reads or schedules in its earlier shape, so no index is divided."""
    sizes = Sizes(program)
    unread_outputs = set(program.outputs) - {
        read.tensor for read in find_reads(*(stage.body for stage in program.stages))
    }
    stages = []
    for stage in program.stages:
        is_eligible = stage.name in unread_outputs and not stage.schedule and not isinstance(stage.body, Scan | Scatter)
        while is_eligible and (split_stage := _split_axes(stage, sizes)):
            stage = split_stage
        stages.append(stage)
    return replace(program, stages=tuple(stages))


def _split_axes(stage: Stage, sizes: Sizes) -> Stage | None:
    """If adjacent axes are used only through one quotient and its remainder, return `stage` with those as its axes."""
    polys = [node.poly for node in iter_nodes(stage.body) if isinstance(node, Index)]
    remainders = [
        atom for poly in polys for atom in poly.find_opaque_atoms() if atom.op == "%" and sizes.try_evaluate(atom.right)
    ]
    axes = get_non_unit_axes(stage, sizes)
    names, shape = tuple(axes), tuple(axes.values())
    for atom in dict.fromkeys(remainders):
        for first, stop in combinations(range(len(axes) + 1), 2):
            element_count = multiply_polys(shape[first:stop])
            flat = flatten_index(map(Poly.of, names[first:stop]), shape[first:stop])
            if sizes.substitute_values(atom.left) != sizes.substitute_values(flat) or sizes(element_count) % sizes(
                atom.right
            ):
                continue
            high, low = (make_unique_name(hint, sizes.get_used_names(stage)) for hint in ("high", "low"))
            body = _rename_atoms(stage.body, {Opaque("//", atom.left, atom.right): high, atom: low})
            if 1 < sizes(atom.right) < sizes(element_count) and FreeSymbols()[body].isdisjoint(names[first:stop]):
                extents = (
                    *shape[:first],
                    fold_small_sizes(element_count // atom.right, sizes),
                    atom.right,
                    *shape[stop:],
                )
                return replace(stage, shape=extents, axes=(*names[:first], high, low, *names[stop:]), body=body)
    return None


def _rename_atoms(body: Expr, names: dict[str, str]) -> Expr:
    """Replace the quotients and remainders that are keys of `names` with the variables of those names."""

    def rename_atom(atom: str) -> Poly:
        if isinstance(atom, Opaque) and atom not in names:
            return make_opaque(atom.op, atom.left.map_atoms(rename_atom), atom.right)
        return Poly.of(names.get(atom, atom))

    return rewrite_bottom_up(
        body, lambda expr: index(expr.poly.map_atoms(rename_atom)) if isinstance(expr, Index) else expr
    )
