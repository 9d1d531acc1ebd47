"""Text as editors and spreadsheets save it."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(head: bytes) -> str:
    """The codec for a file that starts with `head`. A byte-order mark is consumed by the codec."""
    for mark, codec in _MARKS:
        if head.startswith(mark):
            return codec
    # UTF-8 text has no zero bytes; unmarked UTF-16 has one beside every ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"
