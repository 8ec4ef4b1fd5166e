"""A Markdown table, printed row by row as its figures come in."""


def print_head(*names):
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
