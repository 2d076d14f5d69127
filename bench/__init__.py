"""jaxest beside its peers, on whatever device is present. Run `python -m bench --help`."""
