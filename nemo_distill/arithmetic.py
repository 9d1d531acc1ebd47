"""Integer division that rounds up."""


def ceil_div(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
