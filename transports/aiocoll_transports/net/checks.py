"""Checks of the fields of what comes from the network."""

MAX_TEXT = 255


def check_number(name: str, value: object, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r:.80}")
    return value


def check_text(name: str, value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_TEXT or not value.isprintable():
        raise ValueError(f"{name} must be 1 to {MAX_TEXT} printable characters, not {value!r:.80}")
    return value
