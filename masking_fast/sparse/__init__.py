"""The packed index of a sparse set of cells, and the ways to find a mask's cells."""
