"""The product of a strip of weight rows with some tokens, written once for every format."""

from collections.abc import Iterator
from functools import partial
from itertools import count

from woodstar.pager.formats.tensors import SCALES, stored_bytes
from woodstar.runtime.backends.cpu.codegen import in_order
from woodstar.runtime.backends.cpu.codegen.addresses import (
    LINE,
    in_whole,
    onward,
    prefetching,
    spaced,
    streaming,
)
from woodstar.runtime.backends.cpu.codegen.arithmetic import Arithmetic, Float32, Panel
from woodstar.runtime.backends.cpu.codegen.blocks import BlockFormat
from woodstar.runtime.backends.cpu.codegen.emitter import I64, Value, Variable
from woodstar.runtime.backends.cpu.codegen.isa import Portable
from woodstar.runtime.backends.cpu.sizes import SPAN, STRIP

# A panel's last row is needed as soon as its first, so prefetches run this far into the one after.
_LEAD = 4096
# A longer panel has left the first level of cache by its turn, and a load that misses there queues
# behind the prefetches. So each row's lines are brought back shortly before they are needed.
_LONG_PANEL, _ROW_LEAD = 20 << 10, 640


def encode(
    arithmetic: Arithmetic, v: Portable, x: Value, inputs: Value, out: Value, span_step: Value
) -> None:
    """Encode one row, of whole units, into records `span_step` bytes apart."""
    with v.loop(inputs, arithmetic.unit) as at:
        values = [v.load(x + (at + i) * 4, v.floats) for i in range(0, arithmetic.unit, v.lanes)]
        arithmetic.encode(v, values, out + at // SPAN * span_step, at % SPAN // arithmetic.unit)


def expand(
    block: type[BlockFormat], v: Portable, weights: Value, scales: Value, blocks: Value, out: Value
) -> None:
    """Dequantise up to a strip's worth of consecutive blocks to out[weight][STRIP].

    If their scales lie apart, each block has four bytes for them at `scales`.
    """
    with v.loop(blocks, v.lanes) as first:
        rows = [weights + (first + lane) * block.size for lane in range(v.lanes)]
        own_scales = [scales + (first + lane) * 4 for lane in range(v.lanes)]
        for index, values in enumerate(Float32(block).operands(block(v, rows, own_scales))):
            v.store(out + (first + index * STRIP) * 4, values)


def multiply(
    arithmetic: Arithmetic,
    v: Portable,
    weights: Value,
    row_bytes: Value,
    inputs: Value,
    x: Value,
    span_step: Value,
    tokens: Value,
    out: Value,
    out_step: Value,
    scratch: Value,
    stop: Value,
    then: Value,
    scales: Value,
    scale_step: Value,
) -> None:
    """out[token][STRIP] = weights[STRIP] @ x[span][token], prefetching what is read next.

    That is whatever follows the strip, up to the address `stop`, and after that what is at `then`.
    `scales` and the step from one row's to the next matter only where scales lie apart. For
    transposed weights, that step leads from one input's weights to the next's. If `row_bytes` is 0
    there is one row, and only each token's first output is sure to be computed.
    One token after the last may be read and written too.
    """
    if in_order.suits(arithmetic, v):
        fits = inputs < in_order.MOST_BLOCKS * arithmetic.unit + 1
        with v.when((tokens < 2) & (row_bytes > _LONG_PANEL // v.lanes) & fits):
            v.hand_over(partial(in_order.product, arithmetic))
    # Few tokens don't repay the trip through scratch. Their count is rounded up to a compiled one.
    for few in arithmetic.few_tokens(v):
        with v.when(tokens < few + 1):
            v.hand_over(partial(_product, arithmetic, few))
    v.hand_over(partial(_product, arithmetic, 0))


def _product(arithmetic: Arithmetic, few: int, v: Portable) -> None:
    """`multiply` for a `few` tokens, or if that is 0 for any number."""
    weights, row_bytes, inputs, x, span_step, tokens, *rest = v.arguments
    out, out_step, scratch, stop, then, scales, scale_step = rest
    block = arithmetic.block
    vector_bytes = 4 * v.lanes
    operands_in_block = block.weights // arithmetic.inputs_per_operand
    spans, blocks_in_span = (inputs + (SPAN - 1)) // SPAN, SPAN // block.weights
    span_bytes = blocks_in_span * block.size
    lines_in_panel = 0 if block.transposed else v.lanes * block.size / LINE

    def unpack(first_row: Value, number: Value) -> Panel:
        if block.transposed:
            start = weights + first_row * (block.size // block.weights)
            start += number * block.weights * scale_step
            return arithmetic.operands(
                block(v, [start + scale_step * i for i in range(block.weights)])
            )
        start = weights + first_row * row_bytes + number * block.size
        rows, own_scales = spaced(v, start, row_bytes), []
        if block.__name__ in SCALES:
            format, _, columns = SCALES[block.__name__]
            column = number * block.weights // columns
            start = scales + first_row * scale_step + column * stored_bytes(format, 1)
            own_scales = [start + scale_step * r for r in range(v.lanes)]
        return arithmetic.operands(block(v, rows, own_scales))

    def ahead_of(first_row: Value, rows: int, span: Value, lead: Value) -> Value:
        """Where to prefetch, `lead` bytes on in address order, while these rows' span is used."""
        here = weights + first_row * row_bytes + span * (rows * span_bytes)
        return onward(here + lead, stop, then)

    def add(
        panels: list[Panel], first_row: Value, span: Value, unit: Value, token: Value, size: int
    ) -> None:
        first = x + span * span_step + token * arithmetic.record_bytes
        records = [first + t * arithmetic.record_bytes for t in range(size)]
        outputs = [out + (token + t) * out_step + first_row * 4 for t in range(size)]
        arithmetic.accumulate(v, panels, records, unit, outputs)

    def pieces(span: Value, size: int) -> int | Value:
        """How many pieces of this size a span holds. The last span may be short."""
        return 1 if size == SPAN else (inputs - span * SPAN).at_most(SPAN) // size

    def along_rows(first_row: Value, span: Value) -> Value:
        """Where to prefetch in the panel's first row, or at its end in the next panel's."""
        own = weights + first_row * row_bytes
        column = span * span_bytes + in_whole(_ROW_LEAD, span_bytes)
        following = onward(own + row_bytes * v.lanes, stop, then) - row_bytes
        return (column < row_bytes).choose(own, following) + column

    def from_registers(size: int) -> None:
        rows = v.lanes * (2 if arithmetic.waits_on_sums(v) else 1)
        leads = [] if block.transposed else [round(_LEAD / rows / span_bytes) * rows * span_bytes]
        # The core drops prefetches while memory is saturated, so each line is asked for twice,
        # unless the arithmetic is too slow to saturate it.
        if saturates := leads and block.size >= LINE // 2:
            leads.insert(0, leads[0] + in_whole(3 * rows * block.size, rows * span_bytes))
        needed = row_bytes.equals(0).choose(row_bytes.like(1), STRIP)
        with v.loop(needed, rows) as first_row, v.loop(spans) as span:
            starts = [v.hide(ahead_of(first_row, rows, span, row_bytes * rows + n)) for n in leads]
            in_row = v.hide(along_rows(first_row, span))
            with v.loop(pieces(span, block.weights)) as index:
                if saturates and v.lanes == rows == 16 and size <= 2:  # Else it costs too much.
                    with v.when(row_bytes > _LONG_PANEL // rows):
                        for row in spaced(v, in_row + index * block.size, row_bytes):
                            for line in range(0, block.size, LINE):
                                v.prefetch(row + line, once=True)
                number = span * blocks_in_span + index
                panels = [unpack(first_row + row, number) for row in range(0, rows, v.lanes)]
                for start in starts:
                    at = start + index * (rows * block.size)
                    panels[0] = streaming(v, panels[0], operands_in_block, at, rows * block.size)
                add(panels, first_row, span, index, span.like(0), size)

    def through_scratch() -> None:
        sizes, rows = arithmetic.tiles(v), v.panels * v.lanes
        slot_bytes = v.panels * vector_bytes
        # Unpacking and each tile issue half a span's prefetches, with steps that share it out.
        passes = (tokens + (sizes[0] - 1)) // sizes[0] + 1
        step = (passes + (2 * LINE - 1)) // passes

        def reload(address: Value) -> Iterator[Value]:
            return (v.load(address + slot * slot_bytes, v.ints) for slot in count())

        def fetch(_: int) -> None:
            v.prefetch(ahead.value)
            ahead.value = v.hide(ahead.value + step)  # LLVM would keep an address for each.

        with v.loop(STRIP, rows) as first_row, v.loop(spans) as span:
            ahead = Variable(ahead_of(first_row, rows, span, row_bytes * STRIP))
            with v.loop(v.panels) as p:
                cursor = Variable(scratch + p * vector_bytes)
                with v.loop(pieces(span, block.weights)) as index:
                    panel, slots = unpack(first_row + p * v.lanes, span * blocks_in_span + index), 0
                    for operand in prefetching(panel, operands_in_block, lines_in_panel / 2, fetch):
                        v.store(cursor.value + slots * slot_bytes, operand)
                        slots += 1
                    cursor.value += slots * slot_bytes

            units = block.weights // arithmetic.unit
            token = Variable(v.constant(I64))
            for size in sizes:
                with v.repeat(lambda: tokens - token.value > size - 1):  # noqa: B023
                    with v.loop(pieces(span, arithmetic.unit)) as unit:
                        unpacked = scratch + unit * (slots // units * slot_bytes)
                        panels = [reload(unpacked + p * vector_bytes) for p in range(v.panels)]
                        lines = v.panels * lines_in_panel / units / 2
                        panels[0] = prefetching(panels[0], operands_in_block // units, lines, fetch)
                        add(panels, first_row, span, unit, token.value, size)
                    token.value += size

    if block.__name__ in SCALES:
        with v.loop(scale_step * STRIP, LINE) as line:
            v.prefetch(scales + scale_step * STRIP + line)
    with v.loop(tokens) as token:
        for row in range(0, STRIP, v.lanes):
            v.store(out + token * out_step + 4 * row, v.constant(v.floats))
    from_registers(few) if few else through_scratch()
