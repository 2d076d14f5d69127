"""The numerical core: weighted rows in, a solution out. It imports nothing from above."""
