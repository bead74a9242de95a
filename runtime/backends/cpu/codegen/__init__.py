"""Inner loops, written as Python that emits LLVM IR for one instruction set.

Python's loops unroll and its lists are registers. A lane is always one output, so floats are never
summed across lanes in an order that depends on the batch.
"""
