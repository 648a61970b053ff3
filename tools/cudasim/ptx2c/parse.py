"""Parses PTX text into a syntax tree. Anything that it does not recognize raises PtxError."""

import math
import re
from dataclasses import dataclass, field

BITS = {f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)} | {
    "pred": 1, "f16": 16, "bf16": 16, "f32": 32, "f64": 64, "f16x2": 32, "bf16x2": 32, "tf32": 32,
    "e4m3x2": 16, "e5m2x2": 16,
}  # fmt: skip
SPACES = (".reg", ".param", ".local", ".shared", ".global", ".const")
TOKEN = re.compile(
    r"""(?P<skip>//[^\n]*|/\*.*?\*/|\.(?:loc|file)\s[^\n]*|\s+)
      | "(?:\\.|[^"\\])*" | \d+\.\d*(?:[eE][-+]?\d+)? | \.\w+ | [%\w$](?:[\w$.]|::)* | \S""",
    re.VERBOSE | re.DOTALL,
)


class PtxError(Exception):
    """The module cannot be loaded; the message says why."""


@dataclass(frozen=True)
class Name:
    text: str
    negated: bool = False
    offset: int = 0


@dataclass(frozen=True)
class Number:
    value: int | float
    float_bits: int = 0  # 32 or 64 when `value` is the bit pattern of a float


@dataclass(frozen=True)
class Address:
    base: Name | Number
    coordinates: tuple[Operand, ...] = ()  # of [tensor_map, {x, y}]


@dataclass(frozen=True)
class Group:
    """A vector {a, b}, a pair a|b or an argument list (a, b)."""

    items: tuple[Operand, ...]


Operand = Name | Number | Address | Group


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    align: int
    size: int
    extern: bool = False
    values: list[Name | Number] = field(default_factory=list)


@dataclass(eq=False)
class Label:
    targets: tuple[str, ...] = ()  # of a .branchtargets list


@dataclass
class Scope:
    parent: Scope | None
    names: dict[str, Variable | Label] = field(default_factory=dict)
    ranges: dict[str, tuple[str, int]] = field(default_factory=dict)  # %r<10> is "%r": (type, 10)

    def find_symbol(self, name: str) -> Variable | Label | None:
        """Look `name` up here and in the enclosing scopes. A register of a range is created on first use."""
        if name not in self.names:
            prefix = name.rstrip("0123456789")
            type_, count = self.ranges.get(prefix, ("", 0))
            if prefix == name or int(name[len(prefix) :]) >= count:
                return self.parent.find_symbol(name) if self.parent else None
            self.names[name] = Variable(name, "reg", type_, 0, 0)
        return self.names[name]


@dataclass
class Instruction:
    line: int
    scope: Scope
    guard: Name | None
    mnemonic: str
    operands: list[Operand]


@dataclass
class Function:
    name: str
    is_kernel: bool
    results: list[Variable]
    params: list[Variable]
    tuning: dict[str, list[int]]
    body: list[Instruction | Label]


@dataclass
class Module:
    version: int = 0
    target: str = ""
    scope: Scope = field(default_factory=lambda: Scope(None))
    functions: dict[str, Function] = field(default_factory=dict)

    @property
    def sm(self) -> int:
        return int(self.target[3:].rstrip("af"))


class Parser:
    """A recursive-descent parser. The token list ends with an empty string."""

    def __init__(self, text: str) -> None:
        self.tokens: list[tuple[str, int]] = []
        line = 1
        for match in TOKEN.finditer(text):
            if match.lastgroup:
                line += match.group().count("\n")
            else:
                self.tokens.append((match.group(), line))
        self.tokens.append(("", line))
        self.position = 0

    def peek(self) -> str:
        return self.tokens[self.position][0]

    def make_error(self, message: str) -> PtxError:
        return PtxError(f"PTX line {self.tokens[max(self.position - 1, 0)][1]}: {message}")

    def take_token(self) -> str:
        token = self.peek()
        if not token:
            raise self.make_error("unexpected end of text")
        self.position += 1
        return token

    def accept(self, *tokens: str) -> bool:
        """Consume the next token if it is one of `tokens`, and return whether it was."""
        return self.peek() in tokens and bool(self.take_token())

    def expect(self, token: str) -> None:
        """Consume the next token, and raise PtxError unless it is `token`."""
        if (actual := self.take_token()) != token:
            raise self.make_error(f"expected '{token}' but found '{actual}'")

    def skip_past(self, token: str) -> None:
        while self.take_token() != token:
            pass

    def parse_number(self) -> Number:
        sign = -1 if self.accept("-") else 1
        text = self.take_token()
        try:
            if text[:2].lower() in ("0f", "0d"):
                bits = 32 if text[1] in "fF" else 64
                return Number(int(text[2:], 16) ^ (sign < 0) << (bits - 1), bits)
            if "." in text:
                return Number(sign * float(text))
            digits = text.rstrip("U")
            return Number(sign * int(digits, 8 if re.fullmatch(r"0\d+", digits) else 0))
        except ValueError:
            raise self.make_error(f"expected a number but found '{text}'") from None

    def parse_integer(self) -> int:
        return int(self.parse_number().value)

    def parse_scalar(self) -> Name | Number:
        if self.accept("~"):
            return Number(~self.parse_integer())
        if self.peek() == "-" or self.peek()[:1].isdigit():
            return self.parse_number()
        negated = self.accept("!")
        text = self.take_token()
        if text == "generic" and self.accept("("):
            text = self.take_token()
            self.expect(")")
        if not re.match(r"[%\w$]", text):
            raise self.make_error(f"unexpected '{text}'")
        offset = 0
        while self.accept("+") or self.peek() == "-":
            offset += self.parse_integer()
        return Name(text, negated, offset)

    def parse_operands(self, end: str) -> list[Operand]:
        """Parse comma-separated operands, and consume the closing token `end`."""
        items: list[Operand] = []
        while not self.accept(end):
            if items:
                self.expect(",")
            items.append(self.parse_operand())
        return items

    def parse_operand(self) -> Operand:
        if self.accept("{"):
            return Group(tuple(self.parse_operands("}")))
        if self.accept("("):
            return Group(tuple(self.parse_operands(")")))
        if self.accept("["):
            base, coordinates = self.parse_scalar(), []
            if self.accept(","):
                self.expect("{")
                coordinates = self.parse_operands("}")
            self.expect("]")
            return Address(base, tuple(coordinates))
        first = self.parse_scalar()
        return Group((first, self.parse_scalar())) if self.accept("|") else first

    def parse_initializer(self) -> list[Name | Number]:
        self.expect("=")
        value = self.parse_operand()
        items = value.items if isinstance(value, Group) else (value,)
        scalars = [item for item in items if isinstance(item, (Name, Number))]
        if len(scalars) != len(items):
            raise self.make_error("nested initializers are not supported")
        return scalars

    def parse_declaration(self, scope: Scope, extern: bool = False, single: bool = False) -> Variable:
        """Declare one or more names in `scope` and return the last."""
        space, type_, align, pointer = self.take_token()[1:], "", 0, False
        while self.peek().startswith("."):
            identifier = self.take_token()[1:]
            if identifier == "align":
                value = self.parse_integer()
                align = align if pointer else value  # after .ptr it is the pointee's alignment
            elif identifier in BITS:
                type_ = identifier
            elif identifier == "ptr" or (pointer and f".{identifier}" in SPACES):
                pointer = True
            else:
                raise self.make_error(f"unsupported .{identifier} in a declaration")
        if not type_:
            raise self.make_error("a declaration without a type")
        width = BITS[type_] // 8
        while True:
            variable = Variable(self.take_token(), space, type_, align or width, width, extern)
            if space == "reg" and self.accept("<"):
                scope.ranges[variable.name] = (type_, self.parse_integer())
                self.expect(">")
            else:
                scope.names[variable.name] = variable
            while self.accept("["):
                variable.size *= 0 if self.peek() == "]" else self.parse_integer()
                self.expect("]")
            if self.peek() == "=":
                variable.values = self.parse_initializer()
                variable.size = variable.size or width * len(variable.values)
            if single or not self.accept(","):
                return variable

    def parse_parameters(self, scope: Scope) -> list[Variable]:
        params: list[Variable] = []
        if self.accept("("):
            while not self.accept(")"):
                self.accept(",")
                if self.peek() != ".param":
                    raise self.make_error(f"unsupported parameter kind {self.peek()}")
                params.append(self.parse_declaration(scope, single=True))
        return params

    def parse_block(self, scope: Scope, body: list[Instruction | Label]) -> None:
        """Append the instructions and labels up to the matching `}` to `body`, flattening nested blocks."""
        while not self.accept("}"):
            token, line = self.tokens[self.position]
            if self.accept("{"):
                self.parse_block(Scope(scope), body)
            elif self.accept(".pragma", ";"):
                if token == ".pragma":
                    self.skip_past(";")
            elif token in SPACES:
                self.parse_declaration(scope)
                self.expect(";")
            elif token.startswith("."):
                raise self.make_error(f"unsupported directive {token}")
            else:
                guard = Name(negated=self.accept("!"), text=self.take_token()) if self.accept("@") else None
                identifier = self.take_token()
                if not self.accept(":"):
                    body.append(
                        Instruction(line, scope, guard, identifier, self.parse_instruction_operands(identifier))
                    )
                elif self.accept(".branchtargets"):
                    scope.names[identifier] = Label(
                        tuple(o.text for o in self.parse_operands(";") if isinstance(o, Name))
                    )
                else:
                    label = scope.names[identifier] = Label()
                    body.append(label)

    def parse_instruction_operands(self, mnemonic: str) -> list[Operand]:
        try:
            return self.parse_operands(";")
        except PtxError as error:
            raise PtxError(f"{error} in `{mnemonic}`") from None

    def parse_function(self, module: Module) -> None:
        """Parse an .entry or .func, and add it to `module` unless it is only a prototype."""
        is_kernel = self.take_token() == ".entry"
        scope = Scope(module.scope)
        results = self.parse_parameters(scope)
        function = Function(self.take_token(), is_kernel, results, self.parse_parameters(scope), {}, [])
        while self.peek().startswith("."):
            directive = self.take_token()[1:]
            if directive in ("maxntid", "reqntid", "minnctapersm", "maxnreg", "reqnctapercluster", "maxclusterrank"):
                function.tuning[directive] = [self.parse_integer()]
                while self.accept(","):
                    function.tuning[directive].append(self.parse_integer())
            elif directive == "pragma":
                self.skip_past(";")
            elif directive not in ("noreturn", "explicitcluster"):
                raise self.make_error(f"unsupported directive .{directive}")
        if not self.accept(";"):
            self.expect("{")
            self.parse_block(scope, function.body)
            module.functions[function.name] = function

    def parse_module(self) -> Module:
        module = Module()
        while self.peek():
            extern = self.accept(".extern")
            self.accept(".visible", ".weak", ".common")
            if self.accept(".version"):
                module.version = math.floor(self.parse_number().value * 10 + 0.5)
            elif self.accept(".target"):
                module.target = self.take_token()
                if self.accept(","):
                    self.expect("debug")
            elif self.accept(".address_size"):
                self.expect("64")
            elif self.accept(".section"):
                self.skip_past("}")
            elif self.accept(".pragma"):
                self.skip_past(";")
            elif self.peek() in (".entry", ".func"):
                self.parse_function(module)
            elif self.peek() in (".global", ".const", ".shared"):
                self.parse_declaration(module.scope, extern)
                self.expect(";")
            else:
                raise self.make_error(f"unsupported directive {self.take_token()}")
        if not module.version or not re.fullmatch(r"sm_\d+[af]?", module.target):
            raise PtxError("missing .version or .target")
        return module
