"""Assigns addresses and C names to the symbols of a module and of its functions."""

from dataclasses import dataclass, field

from .parse import BITS, Function, Label, Module, PtxError, Variable

SHARED_VARIABLE_LIMIT = 8190  # below SHARED_SLOT_COUNT in driver/abi.h


def align_up(size: int, align: int) -> int:
    return -(-size // align) * align


def assign_offsets(variables: list[Variable]) -> tuple[dict[Variable, int], int]:
    """Return each variable's offset when they are laid out in order, and the total size in bytes."""
    offsets, end = {}, 0
    for variable in variables:
        offsets[variable] = align_up(end, variable.align)
        end = offsets[variable] + variable.size
    return offsets, end


class ModuleLayout:
    """The indices and C names that all functions of a module share."""

    def __init__(self, module: Module) -> None:
        self.module = module
        declared = [v for v in module.scope.names.values() if isinstance(v, Variable)]
        self.globals = {v: i for i, v in enumerate(v for v in declared if v.space != "shared" and not v.extern)}
        self.function_names = {name: f"f{i}" for i, name in enumerate(module.functions)}
        self.dynamic_align = max([16, *(v.align for v in declared if v.space == "shared" and v.extern)])
        self.shared_indices: dict[Variable, int] = {}
        self.site_lines: list[int] = []

    def get_global_index(self, variable: Variable) -> int:
        if variable.extern:
            raise PtxError(f"unresolved extern variable {variable.name}")
        return self.globals.setdefault(variable, len(self.globals))

    def get_shared_index(self, variable: Variable) -> int:
        """Return the index of `variable` in the address table that the driver fills. Extern arrays share index 0."""
        index = 0 if variable.extern else self.shared_indices.setdefault(variable, len(self.shared_indices) + 1)
        if index > SHARED_VARIABLE_LIMIT:
            raise PtxError("too many shared variables in one module")
        return index


@dataclass
class Frame:
    """The symbols and features that one function uses, collected while its instructions are translated."""

    layout: ModuleLayout
    function: Function
    names: dict[Variable | Label, str] = field(default_factory=dict)
    locals: dict[Variable, None] = field(default_factory=dict)
    shared: dict[Variable, None] = field(default_factory=dict)
    callees: dict[str, None] = field(default_factory=dict)
    accumulators: dict[Variable, int] = field(default_factory=dict)  # indices in the C array `accumulators`
    cooperative: bool = False
    compact_shared: bool = False  # see driver/shared.c
    increased_register_count: int = 0  # the largest operand of setmaxnreg.inc

    def get_c_name(self, symbol: Variable | Label) -> str:
        if isinstance(symbol, Variable) and symbol in self.accumulators:
            return f"accumulators[{self.accumulators[symbol]}]"
        return self.names.setdefault(symbol, f"v{len(self.names)}")

    def get_param_offset(self, variable: Variable) -> int | None:
        """Return the offset of `variable` in the launch's parameter buffer; None unless it is a kernel parameter."""
        return assign_offsets(self.function.params)[0].get(variable) if self.function.is_kernel else None

    def emit_address(self, variable: Variable) -> str:
        """Return a C expression for the address of `variable` in its state space, and record that it is used."""
        if variable.space == "shared":
            self.shared[variable] = None
            return f"(u64)sim_block.shared_addresses[{self.layout.get_shared_index(variable)}]"
        if variable.space in ("global", "const"):
            return f"sim_block.globals[{self.layout.get_global_index(variable)}]"
        if variable.space == "param" and (offset := self.get_param_offset(variable)) is not None:
            return f"(PARAM_BASE + {offset})"
        if variable.space == "param" and variable not in self.function.params:
            raise PtxError(f"cannot take the address of {variable.name}")
        self.locals[variable] = None  # a function's parameter is copied to local memory for this
        return f"{self.get_c_name(variable)}_address"


def get_c_type(type_: str) -> str:
    """Return the C integer type that holds the bits of the PTX type `type_`."""
    return f"{'s' if type_[0] == 's' else 'u'}{max(BITS[type_], 8)}"
