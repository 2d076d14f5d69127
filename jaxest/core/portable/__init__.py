"""The portable route: whole matrices and library calls, for any device and for wide problems."""
