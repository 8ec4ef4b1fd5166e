def is_emulated() -> bool:
    return False
