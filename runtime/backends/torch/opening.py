"""Opens the torch backend, alone or with a device's memory as a tier above RAM."""

import torch

from woodstar.kv.pool import PagePool
from woodstar.pager.pager import Pager
from woodstar.runtime.backends.base import Precision
from woodstar.runtime.backends.torch.backend import TorchBackend
from woodstar.runtime.backends.torch.device import limited_allocator
from woodstar.runtime.backends.torch.pages import Mirror
from woodstar.runtime.backends.torch.tier import ExpertTier
from woodstar.runtime.options import Options
from woodstar.runtime.vram import DRIVER_BYTES, DevicePlan


def open_torch(precision: Precision, threads: int, device: str | None = None) -> TorchBackend:
    torch.set_num_threads(threads)
    return TorchBackend(precision, device)


def open_device(
    plan: DevicePlan, options: Options, threads: int, pager: Pager, pool: PagePool
) -> tuple[TorchBackend, ExpertTier]:
    """KV and experts take their whole shares now. Closing the backend gives them back."""
    backend = open_torch(options.precision, threads, plan.name)
    with backend.resources as opening:
        if plan.name != "cpu":
            size = plan.budget - DRIVER_BYTES[plan.name]
            opening.enter_context(limited_allocator(plan.name, size))
        pages = min(plan.kv_bytes // pool.layout.page_bytes, pool.max_pages)
        backend.mirror = Mirror(pool, plan.name, pages)
        tier = ExpertTier(pager, plan.name, plan.expert_bytes, options.policy or "default")
        opening.callback(tier.close)
        backend.resources = opening.pop_all()
    return backend, tier
