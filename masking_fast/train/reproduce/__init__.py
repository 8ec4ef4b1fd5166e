"""`masking-fast reproduce`: the paper's comparisons, their runs, and their table and curves."""
