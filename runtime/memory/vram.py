"""How the torch backend's device memory is divided. The parts are fixed when the engine opens.

Dense weights must fit. KV and experts only need a foothold, since what is not on the device is
fetched from RAM.
"""

from dataclasses import dataclass

from woodstar.kv.layout import pages_for
from woodstar.kv.pool import PagePool
from woodstar.pager.pager import Pager
from woodstar.pager.slots import geometry_of
from woodstar.runtime.backends.base import Backend, Experts
from woodstar.runtime.backends.torch import sizes
from woodstar.runtime.models import Architecture
from woodstar.runtime.options import MIB, Options, format_size, parse_size
from woodstar.traces.errors import WoodstarError
from woodstar.traces.system import round_up

# Allowances that have not been measured on a GPU.
DRIVER_BYTES = {"cpu": 0, "cuda": 768 * MIB, "mps": 0}  # what torch's allocator does not see
ALLOCATOR_WASTE = {"cpu": 0, "cuda": 1 / 8, "mps": 1 / 8}  # as a share of dense weights
DEFAULT_SHARE = {"cuda": 0.9, "mps": 0.5}  # of what is free; a Mac's GPU draws on its RAM

TEMPORARIES = 2  # torch's operations are not fused, so a step takes this many times its arrays
LEAST_SLOTS = 2  # experts of each size: one computes while another arrives
SCRATCH_SHARE = KV_SHARE = 0.25  # of what is above the smallest budget, unless experts leave more
MOST_CONTEXTS = 8


@dataclass(frozen=True, kw_only=True)
class DevicePlan:
    """Sizes are in bytes. The five parts together are at most `budget`."""

    name: str
    budget: int
    smallest_budget: int
    runtime_bytes: int  # the driver, and the working memory of one operation
    dense_bytes: int
    scratch_bytes: int  # for the longest step
    kv_bytes: int
    expert_bytes: int
    cache_share: float  # of all experts

    @property
    def step_bytes(self) -> int:
        """The most that `plan.scratch_bytes` may be for a step."""
        return self.scratch_bytes // TEMPORARIES

    @property
    def ram_bytes(self) -> int:
        """What it adds to the resident size of the process."""
        held = self.dense_bytes + self.kv_bytes + self.expert_bytes
        return sizes.STAGING_BUFFERS * sizes.STAGING_BYTES + held * (self.name == "cpu")


def plan_device(
    model: str, architecture: Architecture, options: Options, scratch: tuple[int, int]
) -> DevicePlan | None:
    """None if all lies in RAM. `scratch` is what the shortest step takes, and the longest."""
    name = options.device
    if name == "cpu" and options.vram is None:
        return None
    budget = _budget(options)
    geometry = geometry_of(architecture.expert_extents)
    page = architecture.state_layout(options.precision).page_bytes
    runtime = DRIVER_BYTES[name] + sizes.working_bytes(name)
    dense = int(architecture.resident_bytes * (1 + ALLOCATOR_WASTE[name]))
    least_experts = min(LEAST_SLOTS * geometry.smallest_capacity, geometry.full_capacity)
    least_scratch, most_scratch = (TEMPORARIES * size for size in scratch)
    smallest = round_up(runtime + dense + least_scratch + page + least_experts, MIB)
    if budget < smallest:
        raise WoodstarError(
            f"{model} needs at least {smallest // MIB}MiB on the {name} device, not "
            f"{format_size(budget)}: raise --vram, or use --backend cpu"
        )

    shared, spare = budget - runtime - dense, budget - smallest
    most_kv = MOST_CONTEXTS * pages_for(options.context or architecture.context) * page
    steps = max(min(least_scratch + int(spare * SCRATCH_SHARE), most_scratch), least_scratch)
    kv = min(page + int(spare * KV_SHARE), most_kv)
    experts = min(shared - steps - kv, geometry.full_capacity)
    return DevicePlan(
        name=name,
        budget=budget,
        smallest_budget=smallest,
        runtime_bytes=runtime,
        dense_bytes=dense,
        scratch_bytes=steps,
        kv_bytes=min(shared - steps - experts, most_kv) // page * page,
        expert_bytes=experts,
        cache_share=experts / max(geometry.full_capacity, 1),
    )


def open_device(
    plan: DevicePlan, options: Options, threads: int, pager: Pager, pool: PagePool
) -> tuple[Backend, Experts]:
    """KV and experts take their whole shares now. Closing the backend gives them back."""
    from woodstar.runtime.backends.torch import device, pages, tier
    from woodstar.runtime.backends.torch.backend import TorchBackend

    backend = TorchBackend(options.precision, plan.name, threads)
    with backend.resources as opening:
        if plan.name != "cpu":
            size = plan.budget - DRIVER_BYTES[plan.name]
            opening.enter_context(device.limited_allocator(plan.name, size))
        count = min(plan.kv_bytes // pool.layout.page_bytes, pool.max_pages)
        backend.mirror = pages.Mirror(pool, plan.name, count)
        experts = tier.ExpertTier(backend, pager, plan.expert_bytes, options.policy or "default")
        opening.callback(experts.close)
        backend.resources = opening.pop_all()
    return backend, experts


def _budget(options: Options) -> int:
    from woodstar.runtime.backends.torch.device import free_bytes

    if options.vram is None:
        return int(free_bytes(options.device) * DEFAULT_SHARE[options.device]) // MIB * MIB
    budget = parse_size(options.vram)
    if options.device != "cpu" and budget > (free := free_bytes(options.device)):
        raise WoodstarError(
            f"--vram is {format_size(budget)}, but the {options.device} device has only "
            f"{format_size(free)} free"
        )
    return budget
