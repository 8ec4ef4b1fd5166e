"""A Markdown table, printed row by row as its figures come in."""


def markdown_row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def print_head(*names):
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells):
    print(markdown_row(*cells), flush=True)
