"""The LMMSE through n×n matrices, for problems with about as many columns as rows, or more."""
