"""Integer division."""


def ceil_div(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
