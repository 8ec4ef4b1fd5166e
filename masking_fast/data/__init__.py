"""Users' files: tables of names, saved arrays and labelled images; and from them, batches and label noise."""
