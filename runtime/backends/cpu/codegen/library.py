"""Turns emitting functions into object code, and object code into addresses to call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import signature

import llvmlite.binding as llvm
from llvmlite import ir

from woodstar.pager.formats.tensors import BLOCKS, SCALES
from woodstar.runtime.backends.cpu.codegen import formats, grids, rows, scaled, strips
from woodstar.runtime.backends.cpu.codegen.arithmetic import Arithmetic, choose_arithmetic
from woodstar.runtime.backends.cpu.codegen.blocks import BlockFormat
from woodstar.runtime.backends.cpu.codegen.emitter import I64
from woodstar.runtime.backends.cpu.codegen.isa import INSTRUCTION_SETS, VBMI

FORMATS = {
    name: block
    for module in (formats, grids, scaled)
    for name, block in vars(module).items()
    if name in BLOCKS and isinstance(block, type) and issubclass(block, BlockFormat)
}


@dataclass(frozen=True)
class Target:
    isa: str
    triple: str
    cpu: str  # only tunes, and has no say in what may be emitted
    streams: bool = False  # whether non-temporal prefetches may run many kilobytes ahead
    permutes_bytes: bool = False  # whether AVX-512 comes with VBMI, which changes no result

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        names = *INSTRUCTION_SETS[self.isa].features, *[VBMI] * self.permutes_bytes
        features = ",".join(f"+{name}" for name in names)
        return llvm.Target.from_triple(self.triple).create_target_machine(
            features=features, opt=2, jit=True
        )


def has_separate_rows(format: str) -> bool:
    """Whether a row can be read alone: its weights lie together, and no scale is shared."""
    return not FORMATS[format].transposed and (format not in SCALES or SCALES[format][1] == 1)


@dataclass(frozen=True)
class Unit:
    """What is compiled together: one format's product, or with no format the row loops."""

    format: str = ""
    exact: bool = False

    @property
    def name(self) -> str:
        return f"{self.format}{'-exact' * self.exact}" or "rows"

    @classmethod
    def named(cls, name: str) -> "Unit":
        format, _, exact = name.removeprefix("rows").partition("-")
        return cls(format, bool(exact))

    def plainest(self, target: Target) -> "Unit":
        """Without `exact` where that changes nothing, so that the code is compiled once."""
        plain = Unit(self.format)
        return (
            plain if plain.arithmetic(target).encoding == self.arithmetic(target).encoding else self
        )

    def arithmetic(self, target: Target) -> Arithmetic:
        return choose_arithmetic(FORMATS[self.format], INSTRUCTION_SETS[target.isa], self.exact)

    def routines(self, target: Target) -> Mapping[str, Callable[..., None]]:
        """Each takes an emitter and then the int64 arguments of the function that it emits."""
        if not self.format:
            return rows.ROUTINES
        arithmetic = self.arithmetic(target)
        routines = {
            "encode": partial(strips.encode, arithmetic),
            "multiply": partial(strips.multiply, arithmetic),
        }
        if has_separate_rows(self.format):
            routines["expand"] = partial(strips.expand, arithmetic.block)
        return routines


def optimised(unit: Unit, target: Target) -> llvm.ModuleRef:
    module = ir.Module()
    module.triple = target.triple
    for name, emit in unit.routines(target).items():
        arguments = [I64] * (len(signature(emit).parameters) - 1)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), name)
        function.attributes.add("nounwind")
        function.attributes.alignstack = 64  # so that no spilled vector straddles two cache lines
        v = INSTRUCTION_SETS[target.isa](function)
        v.streams, v.permutes_bytes = target.streams, target.permutes_bytes
        emit(v, *v.arguments)
        v.builder.ret_void()
    # llvmlite's builder has no string attributes.
    text = str(module).replace(" nounwind", f' nounwind "tune-cpu"="{target.cpu}"')
    parsed = llvm.parse_assembly(text)
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(target.machine(), options)
    builder.getModulePassManager().run(parsed, builder)
    return parsed


def compile_unit(unit: Unit, target: Target) -> bytes:
    return bytes(target.machine().emit_object(optimised(unit, target)))


class Library:
    """Loaded object code. Its addresses are valid while it lives."""

    def __init__(self, code: bytes, target: Target) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def __getitem__(self, routine: str) -> int:
        return int(self._engine.get_function_address(routine))
