"""What the torch backend takes beside weights and state. It does not import torch."""

WORKING_FLOATS = {"cpu": 2**20, "cuda": 2**23, "mps": 2**23}  # the most weights or scores at once
WORKING_COPIES = 16  # of that many floats, as an operation's temporaries
STAGING_BUFFERS, STAGING_BYTES = 4, 2**22
CODE_BYTES = {"cpu": 2**26, "cuda": 2**30, "mps": 2**28}  # loaded into RAM when it is first run


def working_bytes(device: str) -> int:
    """What torch's operations take on a device beside their inputs and results."""
    return 4 * WORKING_COPIES * WORKING_FLOATS[device]
