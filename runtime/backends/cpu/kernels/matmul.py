"""Matrix products. One launch runs a list of jobs, each cut into strips of outputs."""

import numpy as np
from llvmlite import ir

from woodstar.runtime.backends.cpu.codegen.emitter import F32, Value, Variable
from woodstar.runtime.backends.cpu.codegen.isa import Portable
from woodstar.runtime.backends.cpu.kernels.emitted import emitted
from woodstar.runtime.backends.cpu.kernels.rowwise import normalise_staged, stage
from woodstar.runtime.backends.cpu.kernels.thread_pool import (
    note_inputs,
    parallel,
    sharing,
    thread_at,
)
from woodstar.runtime.backends.cpu.kernels.weight_prefetch import note_use, own_lines, upcoming
from woodstar.runtime.backends.cpu.sizes import MAX_JOBS, MAX_TOKENS, SHARED_BYTES, SPAN, STRIP
from woodstar.traces.jit import (
    Heads,
    Record,
    Rows,
    Vector,
    address,
    call,
    ceil_div,
    clear,
    copy,
    floats,
    inner,
    kernel,
    optional,
    padded,
    record_at,
    words,
)
from woodstar.traces.records import record

# Weights of one format and shape, and the inner loops that read them.
PART = record(
    "weights heads outputs inputs row_bytes bias",
    "multiply encode encoding record_bytes",
    "scales scale_rows scale_row_bytes",  # where scales lie apart, and the rows to one
    "factor",  # the address of a float32 that multiplies every weight, if there is one
    "input_step",  # of transposed weights: the bytes from one input's to the next's
    "entry",  # among the upcoming matrices
)
JOB = record(
    "part weights scales factor bias first_row first_strip",
    "x span_step tokens out out_step",
)
PART_BYTES, JOB_BYTES = PART.itemsize, JOB.itemsize
part_at, job_at = record_at(PART), record_at(JOB)
_FEW_TOKENS = 8  # whose outputs' lines are fetched ahead


@inner
def encoded_bytes(part: Record) -> int:
    """For one token."""
    return ceil_div(part.inputs, SPAN) * part.record_bytes  # type: ignore[no-any-return]


@inner
def encode_staged(me: Record, part: Record, encoded: int, index: int, count: int) -> None:
    """Encode the staged row as token `index` of `count`."""
    size = part.record_bytes
    call(part.encode, me.row, padded(part.inputs), encoded + index * size, count * size)


@inner
def describe_job(job: Record, at: int, encoded: int, first: int, tokens: int, count: int) -> None:
    """It is for the part `at` and `tokens` of the `count` encoded tokens, from `first`."""
    part = part_at(at, 0)
    job.part, job.first_row, job.tokens = at, 0, tokens
    job.weights, job.scales, job.bias = part.weights, part.scales, part.bias
    job.factor = part.factor
    job.x, job.span_step = encoded + first * part.record_bytes, count * part.record_bytes


@inner
def _job_of(me: Record, strip: int, jobs: int) -> int:
    low, high = 0, jobs
    while high - low > 1:
        middle = (low + high) // 2
        if job_at(me.jobs, middle).first_strip <= strip:
            low = middle
        else:
            high = middle
    return low


@inner
def _weights_of(job: Record) -> int:
    return job.weights + job.first_row * part_at(job.part, 0).row_bytes  # type: ignore[no-any-return]


@emitted
def _put_strip(v: Portable, sums: Value, own: Value, factor: Value, add: Value, out: Value) -> None:
    kind = ir.VectorType(F32, STRIP)
    values = Variable(v.load(sums, kind) * own * factor)
    with v.when(add > 0):
        values.value = v.load(out, kind) + values.value
    v.store(out, values.value)


@inner
def run_strip(
    me: Record, job: Record, strip: int, end: int, then: int, scale: float, add: bool
) -> None:
    """The thread expects to go on to the job's strip `end`, and `then` to the weights there.

    If those are not known, it prefetches this strip again, which takes nothing from memory.
    """
    part, first = part_at(job.part, 0), strip * STRIP
    count = min(STRIP, part.outputs - first)
    skipped = min(STRIP - count, first)  # a last, short strip is moved back over finished rows
    row_bytes = part.row_bytes
    weights = _weights_of(job) + (first - skipped) * row_bytes
    stop, then = _weights_of(job) + min(end * STRIP, part.outputs) * row_bytes, then or weights
    scales, scale_step = job.scales, 0
    if scales:
        scale_step = part.scale_row_bytes if part.scale_rows == 1 else 0  # else a strip shares them
        scales += (job.first_row + first) // part.scale_rows * part.scale_row_bytes
        scales -= skipped * scale_step
    if part.outputs < STRIP and scale_step:
        copy(me.queries, scales, count * scale_step)
        scales = me.queries
    if part.input_step:
        weights = job.weights + (first - skipped) * (row_bytes // part.inputs)
        scale_step = part.input_step
    elif part.outputs == 1 and part.inputs % 32 == 0:
        row_bytes = scale_step = 0  # Every lane reads the one row where it lies.
    elif part.outputs < STRIP or part.inputs % 32:
        wider = row_bytes * padded(part.inputs) // part.inputs
        clear(me.padded, STRIP * wider)
        for row in range(skipped + count):
            copy(me.padded + row * wider, weights + row * row_bytes, row_bytes)
        weights, row_bytes, stop = me.padded, wider, me.padded + STRIP * wider
    for token in range(min(job.tokens, _FEW_TOKENS)):
        own_lines(job.out + token * job.out_step + 4 * first, 4 * count)
    call(
        part.multiply,
        *(weights, row_bytes, padded(part.inputs), job.x, job.span_step, job.tokens),
        *(me.sums, 4 * STRIP, me.unpacked, stop, then, scales, scale_step),
    )
    factor, bias = np.float32(scale), floats(job.bias + 4 * first)
    own = floats(job.factor)[0] if job.factor else np.float32(1)
    for token in range(job.tokens):
        source, target = me.sums + 4 * (token * STRIP + skipped), job.out + token * job.out_step
        if count == STRIP and not job.bias:
            _put_strip(source, own, factor, add, target + 4 * first)
            continue
        sums, out = floats(source), floats(target + 4 * first)
        for i in range(count):
            value = factor * (own * sums[i] + bias[i] if job.bias else own * sums[i])
            out[i] = out[i] + value if add else value


@parallel
def _strip(me: Record, strip: int, jobs: int, after: int, scale: float, add: bool) -> None:
    index, end = _job_of(me, strip, jobs), words(me.run_end)[0]
    job, following = job_at(me.jobs, index), job_at(me.jobs, index + 1)
    then = 0 if me.index else after  # Other threads are idle between launches, and prefetch then.
    if index + 1 < jobs and following.first_strip < end:
        then = _weights_of(following)
    run_strip(me, job, strip - job.first_strip, end - job.first_strip, then, scale, add)


@inner
def run_jobs(me: Record, jobs: int, after: int, scale: float, add: bool) -> None:
    """`after` is the address of the weights that the next launch begins with, or 0."""
    strips = size = 0
    for index in range(jobs):
        job = job_at(me.jobs, index)
        part, job.first_strip = part_at(job.part, 0), strips
        strips += ceil_div(part.outputs, STRIP)
        size += part.outputs * part.row_bytes * job.tokens
    last = job_at(me.jobs, jobs - 1)
    end = last.x + last.span_step * ceil_div(part_at(last.part, 0).inputs, SPAN)
    note_inputs(me, 0, me.jobs, jobs * JOB_BYTES)
    note_inputs(me, 1, job_at(me.jobs, 0).x, end - job_at(me.jobs, 0).x)
    _strip(sharing(me, size), strips, jobs, after, scale, add)


@parallel
def _encode(
    me: Record,
    task: int,
    part: Record,
    x: int,
    row_step: int,
    head_step: int,
    tokens: int,
    norm: int,
    eps: float,
) -> None:
    head, token = divmod(task, tokens)
    stage(me, x + token * row_step + head * head_step, part.inputs)
    if norm:
        normalise_staged(me, part.inputs, norm, eps)
    encode_staged(me, part, me.shared, task, part.heads * tokens)


@inner
def _pass_size(rows: int, part: Record) -> int:
    """Even passes, each within the scratch."""
    most = min(MAX_TOKENS, SHARED_BYTES // (part.heads * encoded_bytes(part)))
    return max(1, ceil_div(rows, max(1, ceil_div(rows, most))))


@inner
def project(
    me: Record,
    x: Rows,
    parts: int,
    count: int,
    norm: int,
    eps: float,
    scale: float,
    add: bool,
    out: Rows,
) -> None:
    """Multiply by `count` stacked parts. Neighbours with one encoding share a launch."""
    outputs = 0
    for index in range(count):
        outputs += part_at(parts, index).outputs
    if x.shape[1] != part_at(parts, 0).inputs or out.shape != (len(x), outputs):
        raise ValueError("linear: shapes differ")
    for index in range(count):
        note_use(me, part_at(parts, index))
    own_lines(me.jobs, count * JOB_BYTES)
    own_lines(me.shared, encoded_bytes(part_at(parts, 0)))
    start, column = 0, 0
    while start < count:
        part, stop = part_at(parts, start), start + 1
        while stop < count and part_at(parts, stop).encoding == part.encoding:
            stop += 1
        size, end = _pass_size(len(x), part), column
        after = part_at(parts, stop).weights if stop < count else upcoming(me)
        for row in range(0, len(x), size):
            tokens, end = min(size, len(x) - row), column
            leader = sharing(me, 4 * tokens * part.inputs)
            _encode(leader, tokens, part, address(x[row]), x.strides[0], 0, tokens, norm, eps)
            for index in range(start, stop):
                job = job_at(me.jobs, index - start)
                describe_job(job, parts + index * PART_BYTES, me.shared, 0, tokens, tokens)
                job.out, job.out_step = address(out[row]) + 4 * end, out.strides[0]
                end += part_at(parts, index).outputs
            run_jobs(me, stop - start, after, scale, add)
        start, column = stop, end


@kernel
def linear(
    leader: int,
    x: Rows,
    parts: int,
    count: int,
    norm: Vector,
    eps: float,
    scale: float,
    add: bool,
    out: Rows,
) -> None:
    project(thread_at(leader, 0), x, parts, count, optional(norm, x.shape[1]), eps, scale, add, out)


@kernel
def linear_heads(leader: int, x: Heads, at: int, out: Heads) -> None:
    me, part = thread_at(leader, 0), part_at(at, 0)
    rows, heads, inputs = x.shape
    if (heads, inputs) != (part.heads, part.inputs) or out.shape != (rows, heads, part.outputs):
        raise ValueError("linear_heads: shapes differ")
    if heads > MAX_JOBS or heads * encoded_bytes(part) > SHARED_BYTES:
        raise ValueError("linear_heads: too many heads")
    note_use(me, part)
    size = _pass_size(rows, part)
    for row in range(0, rows, size):
        tokens = min(size, rows - row)
        count = heads * tokens
        leader = sharing(me, 4 * count * inputs)
        _encode(leader, count, part, address(x[row]), x.strides[0], x.strides[1], tokens, 0, 0.0)
        for head in range(heads):
            job = job_at(me.jobs, head)
            describe_job(job, at, me.shared, head * tokens, tokens, count)
            job.out, job.out_step = address(out[row, head]), out.strides[0]
            job.first_row = head * part.outputs
        run_jobs(me, heads, upcoming(me), 1.0, False)
