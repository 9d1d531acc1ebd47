"""Text as editors and spreadsheets save it."""

import codecs


def detect_encoding(head: bytes) -> str:
    """The codec for a file that starts with `head`. A byte-order mark is consumed by the codec."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # UTF-8 text has no zero bytes; unmarked UTF-16 has one beside every ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"
