"""What people read from a trace: its summary, what-if replays, a page and exports."""
