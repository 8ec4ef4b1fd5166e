"""Reading and writing text files: tables, class lists and mask files."""
