"""The budget: `plan` divides RAM, `vram` a device, and `budget` holds a run to the plan."""
