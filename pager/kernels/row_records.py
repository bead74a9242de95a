"""The row reader's memory, which Python sets up and compiled code works on."""

from woodstar.traces.records import record

LOADS, LOAD_ROWS = 8, 64

# The rows before `end` that no earlier shard has. `origin` is where row 0 would lie in its `file`.
SHARD = record("end file file_size origin")
# In the cache each row has one of the `places`, by its number, and the latest read keeps it.
TABLE = record("row_bytes shards shard_count places held cache")
# Rows of one table, which are read for one request.
LOAD = record("table request phase count")
WANTED = record("number target")
# The loads from `finished` to `started`, which only count up, are in flight. Each has LOAD_ROWS of
# the `parts` and of the `wanted`. `experts` is the expert table, which knows the step's requests.
READER = record("experts queue first_load memory loads parts wanted started finished")
