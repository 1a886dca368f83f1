"""The deflate format (RFC 1951), for kernels: block headers, Huffman tables and tokens.

Positions count bits from the start of the file, which is given as uint32 words. Whatever the bytes are, nothing here
reads more than `PADDING_BYTES` past the position that it is given.
"""

from typing import Any

import numpy as np

from ..backend.vocabulary import Array

PADDING_BYTES = 1024
"""More than the longest block header, which has 17 + 57 + 316 × 14 bits."""
STORED, FIXED, DYNAMIC = 0, 1, 2
"""The kinds of block, as a header's second and third bits give them."""
END, INVALID, NEXT_FIXED = 0, 1, 2
"""The values of tokens that produce no bytes."""

CODE_LENGTHS = 320
"""For each block: the lengths of 288 literal and length codes, and of 32 distance codes."""
TABLE_SIZE = 384
"""For each block and each of its two codes: 16 limits and 16 first ranks. Then both codes' symbols, by rank."""

_DISTANCES, _SYMBOLS = 288, 64
_LONGEST_COPY = 258
_COMPLETE = 1 << 15
_ORDER = (16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15)
# Small tables are packed into integers, five bits an entry, so that they stay in a GPU's registers.
_PLACES_LOW = sum(_ORDER.index(symbol) << 5 * symbol for symbol in range(12))
_PLACES_HIGH = sum(_ORDER.index(symbol) << 5 * (symbol - 12) for symbol in range(12, 19))


def peek(words: Array, at: Any) -> Any:
    """The 32 bits from a position."""
    word = np.uint64(at >> 5)
    return (np.int64(words[word]) | np.int64(words[word + np.uint64(1)]) << 32) >> (at & 31) & 0xFFFFFFFF


def _entry(low: Any, high: Any, index: Any) -> Any:
    return (low >> 5 * index if index < 12 else high >> 5 * (index - 12)) & 31


def _header_code(words: Array, at: Any) -> tuple[Any, Any]:
    """The lengths of the code in which a dynamic header is written, three bits each; and how many there are."""
    count = (peek(words, at) >> 13 & 15) + 4
    return (peek(words, at + 17) | (peek(words, at + 49) & 0x1FFFFFF) << 32) & ((1 << 3 * count) - 1), count


def has_complete_header_code(words: Array, at: Any) -> bool:
    """A quick test that every dynamic block passes, and few other positions."""
    lengths, total = _header_code(words, at)[0], 0
    for n in range(19):
        total += 128 >> (lengths >> 3 * n & 7) & 127
    return total == 128


def read_dynamic_header(words: Array, at: Any, lengths: Array, keep: bool) -> Any:
    """The position after a dynamic block's header, or -1 if it is not valid. With `keep`, fill in `lengths`."""
    head = peek(words, at)
    literals, distances = (head >> 3 & 31) + 257, (head >> 8 & 31) + 1
    if literals > 286 or distances > 30 or not has_complete_header_code(words, at):
        return -1
    packed, count = _header_code(words, at)
    counts = low = high = rank = 0
    for length in range(1, 8):
        for symbol in range(19):
            if packed >> 3 * _entry(_PLACES_LOW, _PLACES_HIGH, symbol) & 7 == length:
                counts += 1 << 5 * length
                low |= symbol << 5 * rank if rank < 12 else 0
                high |= symbol << 5 * (rank - 12) if rank >= 12 else 0
                rank += 1
    at += 17 + 3 * count
    done = value = literal_space = distance_space = distance_codes = 0
    while done < literals + distances:
        bits = peek(words, at)
        rank, used = _header_rank(bits, counts)
        symbol, repeat = _entry(low, high, rank), 1
        if symbol >= 16:
            extra = 2 if symbol == 16 else 3 if symbol == 17 else 7
            repeat, used = (11 if symbol == 18 else 3) + (bits >> used & (1 << extra) - 1), used + extra
        if done + repeat > literals + distances or (symbol == 16 and done == 0):
            return -1
        at, value = at + used, symbol if symbol < 16 else value if symbol == 16 else 0
        space = _COMPLETE >> value & _COMPLETE - 1
        for n in range(done, done + repeat):
            if n == 256 and not value:
                return -1
            if n < literals:
                literal_space += space
            else:
                distance_space, distance_codes = distance_space + space, distance_codes + (value > 0)
            if keep:
                lengths[np.uint64(n if n < literals else n - literals + _DISTANCES)] = value
        done += repeat
        if literal_space > _COMPLETE or distance_space > _COMPLETE:
            return -1
    has_one_distance = distance_codes <= 1 and distance_space == distance_codes * _COMPLETE // 2
    return at if literal_space == _COMPLETE and (distance_space == _COMPLETE or has_one_distance) else -1


def _header_rank(bits: Any, counts: Any) -> tuple[Any, Any]:
    """The rank of the next symbol of a header, and its length."""
    code = first = rank = length = 0
    while length < 7:
        code, length = code << 1 | bits >> length & 1, length + 1
        here = counts >> 5 * length & 31
        if code - first < here:
            break
        rank, first = rank + here, (first + here) << 1
    return rank + code - first, length


def build_table(words: Array, at: Any, lengths: Array, table: Array) -> Any:
    """Fill the zeroed table of the fixed or dynamic block at a position, and return where its tokens start.

    If the header is not valid the table stays empty, and then no token is.
    """
    start = at + 3
    if peek(words, at) >> 1 & 3 == FIXED:
        for n in range(CODE_LENGTHS):
            lengths[n] = 8 if n < 144 else 9 if n < 256 else 7 if n < 280 else 8 if n < _DISTANCES else 5
    else:
        start = read_dynamic_header(words, at, lengths, True)
        if start < 0:
            return at + 3
    _build_code(lengths, 0, _DISTANCES, table, 0)
    _build_code(lengths, _DISTANCES, CODE_LENGTHS, table, 32)
    return start


def _build_code(lengths: Array, first: int, stop: int, table: Array, limits: int) -> None:
    """A canonical Huffman code. For each length: the end of its codes, aligned to 15 bits, and their first rank."""
    for n in range(first, stop):
        table[limits + np.int64(lengths[n])] += 1
    table[limits], code, rank = 0, 0, first
    for length in range(1, 16):
        here = np.int64(table[limits + length])
        code, rank = code + (here << 15 - length), rank + here
        table[limits + length], table[limits + 16 + length] = code, rank
    for n in range(stop - 1, first - 1, -1):
        if lengths[n]:
            ranks = limits + 16 + np.int64(lengths[n])
            table[ranks] -= 1
            table[_SYMBOLS + table[ranks]] = n - first


def _symbol(bits: Any, table: Array, limits: int) -> tuple[Any, Any]:
    """The next symbol and its length. Bits that are no code give 511."""
    code = bits >> 8 & 0xFF | (bits & 0xFF) << 8
    code = code >> 4 & 0x0F0F | (code & 0x0F0F) << 4
    code = code >> 2 & 0x3333 | (code & 0x3333) << 2
    code = (code >> 1 & 0x5555 | (code & 0x5555) << 1) >> 1
    passed = 8 * (code >= table[np.uint64(limits + 8)])
    passed += 4 * (code >= table[np.uint64(limits + passed + 4)])
    passed += 2 * (code >= table[np.uint64(limits + passed + 2)])
    passed += code >= table[np.uint64(limits + passed + 1)]
    if passed == 15:
        return 511, 1
    rank = table[np.uint64(limits + 17 + passed)] + (code - table[np.uint64(limits + passed)] >> 14 - passed)
    return np.int64(table[np.uint64(_SYMBOLS + rank)]), passed + 1


def next_token(words: Array, at: Any, stop: Any, table: Array, header: Any) -> tuple[Any, Any, Any]:
    """The position after a token, how many bytes it gives, and its value. `header` is the block's first three bits.

    A literal's value is -1 - byte, and a copy's is its distance. Two shortcuts keep threads short: equal longest
    copies that start before `stop` count as one, and fixed blocks that follow each other count as one block.
    """
    bits = peek(words, at)
    symbol, used = _symbol(bits, table, 0)
    if symbol < 256:
        return at + used, 1, -1 - symbol
    if symbol == 256:
        goes_on = header == FIXED << 1 and peek(words, at + used) & 7 == header
        return (at + used + 3, 0, NEXT_FIXED) if goes_on else (at + used, 0, END)
    n = symbol - 257
    if n > 28:
        return at + used, 0, INVALID
    extra = 0 if n < 8 or n == 28 else (n >> 2) - 1
    count = _LONGEST_COPY if n == 28 else 3 + (n if n < 8 else _with_extra(4 + (n & 3), extra, bits >> used))
    after = at + used + extra
    more = peek(words, after)
    n, used = _symbol(more, table, 32)
    if n > 29:
        return after + used, 0, INVALID
    extra = 0 if n < 4 else (n >> 1) - 1
    distance, after = 1 + (n if n < 4 else _with_extra(2 + (n & 1), extra, more >> used)), after + used + extra
    if count == _LONGEST_COPY and peek(words, after) == bits:
        repeats = min(32 // (after - at), (stop - 1 - at) // (after - at)) + 1
        return at + repeats * (after - at), repeats * count, distance
    return after, count, distance


def _with_extra(base: Any, count: Any, bits: Any) -> Any:
    return base << count | bits & (1 << count) - 1
