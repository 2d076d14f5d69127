"""The kernel for NVIDIA GPUs, with a problem per thread, through Pallas Mosaic GPU."""
