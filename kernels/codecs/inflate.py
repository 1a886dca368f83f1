"""Inflate one gzip stream with hundreds of thousands of threads.

1. Try every bit as the start of a dynamic block. Very few others have three complete Huffman codes.
2. Cut each block into stretches, and decode each from a guessed bit. Huffman codes fall into step by themselves, so
   handing each stretch's exit to the next as its entry soon changes nothing.
3. On the host, follow the chain of blocks from the first. That finds the stored and fixed blocks and drops false
   starts. If it changes the list of blocks, step 2 is repeated.
4. Decode once more, and write for each output byte either its value or the earlier byte that it copies.
5. Follow those links until only values are left, and compare the file's CRC-32.

Nothing here words an error. Whatever is damaged or unusual gives None, and the caller decodes it on the host.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..backend.device import Device, to_host
from ..backend.vocabulary import Array, Crew, atomic_add, atomic_min, items, kernel, lanes, lowest_bit, share
from . import nvcomp
from .deflate import (
    CODE_LENGTHS,
    DYNAMIC,
    END,
    FIXED,
    INVALID,
    PADDING_BYTES,
    STORED,
    TABLE_SIZE,
    build_table,
    has_complete_header_code,
    next_token,
    peek,
    read_dynamic_header,
)

MAX_BYTES = 2**31 - 1
"""Links between output bytes are int32."""
BYTES_PER_OUTPUT_BYTE = 7
"""The device memory that inflating takes at most, the input and the result included."""

_STRETCH = 1024
_GROUPS = ((1, 1, 1, 3, 8, 21), (55, 144), (377, 987, 2584))
"""How many stretches in a row a thread takes, round by round. After each batch the host looks if that was enough."""
_ATTEMPTS = 4
_MAX_BLOCKS = 1 << 17
_LONG_COPY = 32
_HOPS, _HOP_ROUNDS = 16, 8
"""A round shortens every chain of links at least sixteenfold, so eight are enough for `MAX_BYTES`."""
_NEVER = 1 << 62
_UNSETTLED, _ENDLESS = -2, -1
_EXTRA_FIELD, _NAME, _COMMENT, _KNOWN_FLAGS = 4, 8, 16, 1 | 4 | 8 | 16


def inflate_gzip(device: Device, data: Array, max_bytes: int) -> Array | None:
    """The bytes of a gzip file, as uint8 on the device. `data` is the file as uint8 on the host.

    None if the file is damaged, has several members, or gives more than `max_bytes`.
    """
    if (first := _header_bytes(data)) is None:
        return None
    checksum, size = data[-8:].view("<u4").tolist()
    if not 0 < size <= min(max_bytes, MAX_BYTES):
        return None
    words = device.xp.zeros((len(data) + PADDING_BYTES) // 4 + 1, np.uint32)
    words.view(np.uint8)[: len(data)].set(data)
    stream = _Stream(device, words, data.data, 8 * first, 8 * (len(data) - 8))
    starts = stream.find_starts()
    for _ in range(_ATTEMPTS):
        if starts is None or (blocks := _Blocks.measure(stream, starts)) is None:
            return None
        if (chain := _Chain.follow(stream, blocks)) and chain.is_whole:
            return _expand(stream, blocks, chain, checksum) if chain.size == size else None
        starts = chain and chain.starts
    return None


def _header_bytes(data: Array) -> int | None:
    head, at = data[: 1 << 17].tobytes(), 10
    if len(data) < 20 or head[:3] != b"\x1f\x8b\x08" or head[3] & ~_KNOWN_FLAGS:
        return None
    if head[3] & _EXTRA_FIELD:
        at += 2 + int.from_bytes(head[10:12], "little")
    for text in (_NAME, _COMMENT):
        if head[3] & text and not (at := head.find(0, at) + 1):
            return None
    return at if at < len(data) - 8 else None


@dataclass(frozen=True)
class _Stream:
    """A deflate stream from bit `first` to bit `last`, on the device as `words` and on the host as `data`."""

    device: Device
    words: Array
    data: memoryview
    first: int
    last: int

    def bits(self, at: int) -> int:
        """The 32 bits from a position, or more."""
        return int.from_bytes(self.data[at >> 3 : (at >> 3) + 5], "little") >> (at & 7)

    def launch(self, body: Any, threads: int, *args: Any) -> None:
        self.device.launch(body, self.device.teams(threads // 64 + 1), *args)

    def find_starts(self) -> list[int] | None:
        """The positions that look like a dynamic block's, and the first block's unless it is stored."""
        xp, count = self.device.xp, self.last // 32 + 1
        likely, valid, counts = (
            xp.empty(count // 4 + 64, np.int64),
            xp.empty(_MAX_BLOCKS, np.int64),
            xp.zeros(2, np.int32),
        )
        self.launch(_screen, count, self.words, self.first, self.last, likely, counts)
        self.launch(_confirm, count // 16, self.words, likely, valid, counts, self.words.view(np.uint8))
        screened, confirmed = to_host(counts).tolist()
        if screened > len(likely) or confirmed > len(valid):
            return None
        starts = set(to_host(valid[:confirmed]).tolist())
        return sorted(starts | {self.first} if self.bits(self.first) >> 1 & 3 == FIXED else starts)


@dataclass(frozen=True)
class _Blocks:
    """Blocks that may start at some positions, each decoded up to its end or else to the next position."""

    starts: list[int]
    tables: Array
    stretches: Array
    """Rows: each stretch's block, stop, entry, exit, the bytes that it gives, and the end of a block within it."""
    totals: Array
    """The bytes that all stretches give, up to and including each."""
    summary: list[list[int]]
    """For each block: where it ends, its last stretch, the bytes that it gives, and the total before it."""

    @staticmethod
    def measure(stream: _Stream, starts: list[int]) -> "_Blocks | None":
        """None if decoding does not fall into step."""
        xp, words, count = stream.device.xp, stream.words, len(starts)
        bounds = np.array([*starts, stream.last])
        firsts = np.concatenate([[0], np.cumsum(-(-np.diff(bounds) // _STRETCH))])
        layout, total = xp.asarray(np.stack([bounds, firsts]).astype(np.int64)), int(firsts[-1])
        tables, entries = xp.zeros((count, TABLE_SIZE), np.int32), xp.empty(count, np.int64)
        stretches = xp.empty((6, total), np.int64)
        if not count:
            return _Blocks(starts, tables, stretches, entries, [])
        stream.launch(_build_tables, count, words, layout, xp.zeros((count, CODE_LENGTHS), np.uint8), tables, entries)
        stream.launch(_cut, total, layout, stretches)
        for batch in _GROUPS:
            for group in batch:
                stream.launch(_measure, total // group, words, layout, tables, entries, group, stretches)
            totals, earliest = xp.cumsum(stretches[_SIZE]), xp.full((2, count), _NEVER, np.int64)
            summary = xp.empty((count, 4), np.int64)
            stream.launch(_find_ends, total, layout, stretches, earliest[0], earliest[1])
            stream.launch(_summarise, count, layout, stretches, totals, earliest, summary)
            if ((found := to_host(summary))[:, 0] != _UNSETTLED).all():
                return _Blocks(starts, tables, stretches, totals, found.tolist())
        return None


_BLOCK, _STOP, _ENTRY, _EXIT, _SIZE, _END = range(6)


@dataclass
class _Chain:
    """The blocks that really follow each other, as far as they are known."""

    starts: list[int] = field(default_factory=list)
    """Of the fixed and dynamic ones: the positions to measure next time."""
    placed: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each measured block in the chain: its last stretch, and what takes its totals to places in the output."""
    stored: list[tuple[int, int, int]] = field(default_factory=list)
    """For each stored block: its place in the output, its place in the file, and its bytes."""
    size: int = 0
    is_whole: bool = True
    """If not, a start was missing or false, and the walk went on from the next likely one."""

    @staticmethod
    def follow(stream: _Stream, blocks: _Blocks) -> "_Chain | None":
        """None if the stream is not valid, or something follows it."""
        chain, at, numbers = _Chain(), stream.first, {start: n for n, start in enumerate(blocks.starts)}
        for _ in range(_MAX_BLOCKS):
            header, number = stream.bits(at), numbers.get(at)
            if (after := chain._add(stream, blocks, at, header, number)) is None:
                following = bisect_right(blocks.starts, at) + (number is not None)  # past a false start
                chain.is_whole = False
                if following >= len(blocks.starts):
                    return chain
                at = blocks.starts[following]
            elif after < 0 or header & 1 or after + 3 > stream.last:
                if not chain.is_whole:  # this may be the end of a false chain
                    chain.starts += blocks.starts[bisect_right(blocks.starts, at) :]
                    return chain
                return chain if header & 1 and 0 <= stream.last - after < 8 else None
            else:
                at = after
        return None

    def _add(self, stream: _Stream, blocks: _Blocks, at: int, header: int, number: int | None) -> int | None:
        """Take in one block, and return the position after it: -1 if it is not valid, or None if that is not known."""
        kind = header >> 1 & 3
        if kind == STORED:
            start = (at + 10) // 8
            lengths = stream.bits(8 * start)
            if (lengths ^ lengths >> 16) & 0xFFFF != 0xFFFF:
                return -1
            if length := lengths & 0xFFFF:
                self.stored.append((self.size, start + 4, length))
                self.size += length
            return 8 * (start + 4 + length)
        if kind == FIXED and not header >> 3 & 127:  # empty, as parallel compressors write them
            return at + 10
        if kind not in (FIXED, DYNAMIC):
            return -1
        self.starts.append(at)
        if number is None or blocks.summary[number][0] == _ENDLESS:
            return None
        end, last, size, before = blocks.summary[number]
        self.placed[number] = last, self.size - before
        self.size += size
        return end


def _expand(stream: _Stream, blocks: _Blocks, chain: _Chain, checksum: int) -> Array | None:
    device, words, size = stream.device, stream.words, chain.size
    xp = device.xp
    links, out = xp.empty(size, np.int32), xp.empty(size, np.uint8)
    flags = xp.zeros(_PENDING + _HOP_ROUNDS, np.int32)
    if chain.placed:
        places = np.array([(at, *chain.placed.get(n, (-1, 0))) for n, at in enumerate(blocks.starts)], np.int64)
        copies = xp.empty((size // _LONG_COPY + 1, 3), np.int32)
        arguments = (words, blocks.tables, xp.asarray(places), blocks.stretches, blocks.totals, links, copies, flags)
        stream.launch(_write_links, len(blocks.totals), *arguments)
        device.launch(_write_long_copies, device.teams(len(copies)), copies, flags, links)
    if chain.stored:
        stored = xp.asarray(np.array(chain.stored, np.int64))
        device.launch(_write_stored, device.teams(len(stored)), words.view(np.uint8), stored, links)
    for number in range(_HOP_ROUNDS):
        stream.launch(_follow_links, size, links, number, flags, out)
    message = xp.asarray(np.array([out.data.ptr, size], np.uint64))
    flags[_CHECKSUM : _CHECKSUM + 1] = nvcomp.checksums(message[:1], message[1:], size, nvcomp.CRC32).view(np.int32)
    found = to_host(flags).view(np.uint32)
    return out if not found[_FAULT] and found[_CHECKSUM] == checksum else None


_FAULT, _COPIES, _CHECKSUM, _PENDING = range(4)


def _append(found: Array, counts: Array, counter: int, value: Any) -> None:
    place = np.int64(atomic_add(counts, counter, np.int32(1)))
    if place < found.size:
        found[place] = value


@kernel
def _screen(crew: Crew, words: Array, first: int, last: int, likely: Array, counts: Array) -> None:
    for word in items(crew, last // 32 + 1):
        near = peek(words, 32 * word) | peek(words, 32 * word + 32) << 32
        dynamic = ~near >> 1 & near >> 2 & 0xFFFFFFFF
        while dynamic:
            at, dynamic = 32 * word + lowest_bit(np.uint64(dynamic)), dynamic & dynamic - 1
            if at >= first and at < last and has_complete_header_code(words, at):
                _append(likely, counts, 0, at)


@kernel
def _confirm(crew: Crew, words: Array, likely: Array, valid: Array, counts: Array, unused: Array) -> None:
    for n in items(crew, min(np.int64(counts[0]), likely.size)):
        if read_dynamic_header(words, likely[n], unused, False) >= 0:
            _append(valid, counts, 1, likely[n])


@kernel
def _build_tables(crew: Crew, words: Array, layout: Array, lengths: Array, tables: Array, entries: Array) -> None:
    """`layout` has two rows: each block's position, and its first stretch. A last column closes both."""
    for block in items(crew, entries.size):
        entries[block] = build_table(words, layout[0, block], lengths[block], tables[block])


@kernel
def _cut(crew: Crew, layout: Array, stretches: Array) -> None:
    for n in items(crew, stretches.shape[1]):
        block, above = 0, layout.shape[1] - 1
        while above - block > 1:
            middle = (block + above) >> 1
            block, above = (middle, above) if layout[1, middle] <= n else (block, middle)
        stop = min(layout[0, block] + (n + 1 - layout[1, block]) * _STRETCH, layout[0, block + 1])
        stretches[_BLOCK, n], stretches[_STOP, n], stretches[_ENTRY, n], stretches[_EXIT, n] = block, stop, -1, stop


@kernel
def _measure(
    crew: Crew, words: Array, layout: Array, tables: Array, entries: Array, group: int, stretches: Array
) -> None:
    """Decode again each stretch whose entry has changed. Reading a neighbour's exit too early only costs a round."""
    count = stretches.shape[1]
    for item in items(crew, (count + group - 1) // group):
        for n in range(item * group, min(item * group + group, count)):
            block = stretches[_BLOCK, n]
            at = entries[block] if n == layout[1, block] else stretches[_EXIT, n - 1]
            if at != stretches[_ENTRY, n]:
                stretches[_ENTRY, n], stop, size, end = at, stretches[_STOP, n], 0, -1
                table, header = tables[block], peek(words, layout[0, block]) & 7
                while at < stop:
                    at, length, value = next_token(words, at, stop, table, header)
                    if end < 0:
                        size, end = size + length, at if length == 0 and value == END else -1
                stretches[_EXIT, n], stretches[_SIZE, n], stretches[_END, n] = at, size, end


@kernel
def _find_ends(crew: Crew, layout: Array, stretches: Array, ending: Array, astray: Array) -> None:
    """For each block: its first stretch with an end, and its first that does not start where the one before stopped."""
    for n in items(crew, stretches.shape[1]):
        block = stretches[_BLOCK, n]
        if stretches[_END, n] >= 0:
            atomic_min(ending, block, np.int64(n))
        if n > layout[1, block] and stretches[_ENTRY, n] != stretches[_EXIT, n - 1]:
            atomic_min(astray, block, np.int64(n))


@kernel
def _summarise(crew: Crew, layout: Array, stretches: Array, totals: Array, earliest: Array, summary: Array) -> None:
    for block in items(crew, summary.shape[0]):
        first, last, astray = layout[1, block], earliest[0, block], earliest[1, block]
        before = totals[first] - stretches[_SIZE, first]
        end, size = _UNSETTLED if astray < _NEVER else _ENDLESS, 0
        if last < astray:
            end, size = stretches[_END, last], totals[last] - before
        summary[block, 0], summary[block, 1], summary[block, 2], summary[block, 3] = end, last, size, before


@kernel
def _write_links(
    crew: Crew,
    words: Array,
    tables: Array,
    places: Array,
    stretches: Array,
    totals: Array,
    links: Array,
    copies: Array,
    flags: Array,
) -> None:
    """A link is -1 - value for a literal, and for a copy an earlier index. Long copies are only listed."""
    for n in items(crew, totals.size):
        block = stretches[_BLOCK, n]
        if n > places[block, 1]:
            continue
        at, stop, table, header = (
            stretches[_ENTRY, n],
            stretches[_STOP, n],
            tables[block],
            peek(words, places[block, 0]) & 7,
        )
        to = places[block, 2] + totals[n] - stretches[_SIZE, n]
        while at < stop and at != stretches[_END, n]:
            at, length, value = next_token(words, at, stop, table, header)
            if length == 0:
                if value == INVALID:
                    flags[_FAULT] = 1
            elif value > to:  # a copy from before the start
                flags[_FAULT] = 1
                for k in range(length):
                    links[np.uint64(to + k)] = -1
            elif length >= _LONG_COPY:
                copy = np.int64(atomic_add(flags, _COPIES, np.int32(1)))
                copies[copy, 0], copies[copy, 1], copies[copy, 2] = to, length, value
            else:
                link = first = value if value < 0 else to - value
                for k in range(length):
                    links[np.uint64(to + k)], link = link, link + 1 if link + 1 < to else first
            to += length


@kernel
def _write_long_copies(crew: Crew, copies: Array, flags: Array, links: Array) -> None:
    for copy in share(crew, np.int64(flags[_COPIES])):
        to, distance = np.int64(copies[copy, 0]), np.uint64(copies[copy, 2])
        for k in lanes(np.int64(copies[copy, 1])):
            links[np.uint64(to) + np.uint64(k)] = to - np.int64(distance) + np.int64(np.uint64(k) % distance)


@kernel
def _write_stored(crew: Crew, data: Array, stored: Array, links: Array) -> None:
    for block in share(crew, stored.shape[0]):
        to, start = np.uint64(stored[block, 0]), np.uint64(stored[block, 1])
        for k in lanes(stored[block, 2]):
            links[to + np.uint64(k)] = -1 - np.int64(data[start + np.uint64(k)])


@kernel
def _follow_links(crew: Crew, links: Array, number: int, flags: Array, out: Array) -> None:
    """One round. Another thread may shorten a link meanwhile; the old and the new one lead to the same value."""
    if number and not flags[_PENDING + number - 1]:
        return
    is_pending = False
    for n in items(crew, links.size):
        link = links[np.uint64(n)]
        if link >= 0:
            hops = 0
            while link >= 0 and hops < _HOPS:
                link, hops = links[np.uint32(link)], hops + 1
            links[np.uint64(n)], is_pending = link, is_pending or link >= 0
        elif number:
            continue
        out[np.uint64(n)] = (-1 - link) & 255
    if is_pending:
        flags[_PENDING + number] = 1
