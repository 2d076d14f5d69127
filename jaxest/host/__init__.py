"""The boundary with the caller: arrays as users hold them, and running on them."""
