"""Saved results: a versioned `.npz` file, which `docs/saving.md` describes."""
