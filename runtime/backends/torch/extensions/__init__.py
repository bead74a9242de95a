"""The reference form of the operations that only some families need."""
