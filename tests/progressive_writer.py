"""Writes progressive JPEG files with any scan script, which Pillow cannot do.

A scan is (components, first coefficient, last coefficient, previous shift, shift).
"""

from collections import Counter

import numpy as np

ZIGZAG = sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[0] if sum(at) % 2 else at[1]))
DCT = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8) / 2
DCT[0] /= np.sqrt(2)


def segment(marker, *body):
    return bytes([0xFF, marker, *(len(body) + 2).to_bytes(2), *body])


def coefficients(plane, rows, columns, step):
    """Returns the quantised blocks of a plane, as (rows, columns, 64) in zigzag order."""
    padding = (0, 8 * rows - plane.shape[0]), (0, 8 * columns - plane.shape[1])
    blocks = np.pad(plane - 128.0, padding, "edge").reshape(rows, 8, columns, 8).swapaxes(1, 2)
    return np.rint((DCT @ blocks @ DCT.T)[:, :, *np.transpose(ZIGZAG)] / step).astype(int).tolist()


def signed(value):
    """Returns the bits that follow the symbol of a coefficient."""
    size = abs(value).bit_length()
    return f"{value if value > 0 else value + (1 << size) - 1:0{size}b}" if size else ""


def dc_symbols(blocks, is_refinement, shift):
    """Yields (table, symbol, bits) for pairs of a component and a block."""
    predictors = Counter()
    for component, block in blocks:
        value = block[0] >> shift
        if is_refinement:
            yield None, None, str(value & 1)
        else:
            bits, predictors[component] = signed(value - predictors[component]), value
            yield component, len(bits), bits


def ac_symbols(blocks, first, last, is_refinement, shift):
    ended, ended_bits = 0, ""

    def end_band():
        nonlocal ended, ended_bits
        if ended:
            yield 0, (ended.bit_length() - 1) << 4, f"{ended:b}"[1:] + ended_bits
        ended, ended_bits = 0, ""

    for _, block in blocks:
        gaps, corrections = [""], ""  # `gaps` has the correction bits for each 16 zeros.
        zeros = 0
        for value in block[first : last + 1]:
            size = abs(value) >> shift
            if is_refinement and size > 1:
                gaps[-1] += str(size & 1)
                corrections += str(size & 1)
            elif size == 0:
                zeros += 1
                gaps += [""] * (zeros % 16 == 0)
            else:
                yield from end_band()
                yield from ((0, 0xF0, bits) for bits in gaps[:-1])
                bits = signed(size if value > 0 else -size)
                yield 0, zeros % 16 << 4 | len(bits), bits + gaps[-1]
                gaps, corrections, zeros = [""], "", 0
        if zeros or corrections:
            ended, ended_bits = ended + 1, ended_bits + corrections
    yield from end_band()


def huffman(symbols, shortest):
    """Returns a table's bytes, and its codes. The more frequent symbols get shorter codes."""
    ranked = [symbol for symbol, _ in Counter(symbols).most_common()]
    lengths = [min(shortest + 2 * (rank + 1).bit_length() - 2, 16) for rank in range(len(ranked))]
    codes, used = {}, 0
    for symbol, length in zip(ranked, lengths, strict=True):
        codes[symbol] = f"{used >> (16 - length):0{length}b}"
        used += 1 << (16 - length)
    return [*(lengths.count(length) for length in range(1, 17)), *ranked], codes


def scan_bytes(scan, mcus, restart, shortest):
    components, first, last, previous_shift, shift = scan
    intervals = []
    for start in range(0, len(mcus), restart or len(mcus)):
        blocks = [block for mcu in mcus[start:][: restart or None] for block in mcu]
        options = previous_shift > 0, shift
        symbols = (
            ac_symbols(blocks, first, last, *options) if first else dc_symbols(blocks, *options)
        )
        intervals.append(list(symbols))
    data, codes = segment(0xDD, *restart.to_bytes(2)), {None: {None: ""}}
    everything = [symbol for interval in intervals for symbol in interval]
    for table in sorted({table for table, _, _ in everything} - {None}):
        stored, codes[table] = huffman([s for t, s, _ in everything if t == table], shortest)
        data += segment(0xC4, (first > 0) << 4 | table, *stored)
    specs = [byte for component in components for byte in (component + 1, component << 4)]
    data += segment(0xDA, len(components), *specs, first, last, previous_shift << 4 | shift)
    for number, interval in enumerate(intervals):
        bits = "".join(codes[table][symbol] + extra for table, symbol, extra in interval)
        bits += "1" * (-len(bits) % 8)
        data += bytes([0xFF, 0xD0 + (number - 1) % 8]) if number else b""
        data += int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\x00")
    return data


def write(pixels, factors, script, step=2, restarts=(0,), shortest=1):
    """Encodes the first `len(factors)` channels of `pixels`, which are taken to be YCbCr.

    Each component has the sampling factors (across, down), and a quantisation step of `step` plus
    its index. The scans take their restart intervals from `restarts` in rotation. `shortest` is the
    length of the shortest Huffman code. Each scan redefines the tables of the one before.
    """
    height, width = pixels.shape[:2]
    most_across, most_down = np.max(factors, axis=0).tolist()
    rows, columns = -(-height // (8 * most_down)), -(-width // (8 * most_across))
    planes, blocks, specs = [], [], []
    for index, (across, down) in enumerate(factors):
        planes.append(pixels[:: most_down // down, :: most_across // across, index])
        blocks.append(coefficients(planes[-1], rows * down, columns * across, step + index))
        specs += index + 1, across << 4 | down, index
    data = b"\xff\xd8" + segment(
        0xC2, 8, *height.to_bytes(2), *width.to_bytes(2), len(factors), *specs
    )
    for number, scan in enumerate(script):
        components, first, _, previous_shift, _ = scan
        for index in components:
            # Only the table that a component has in its first scan counts.
            data += segment(0xDB, index, *[99 if first or previous_shift else step + index] * 64)
        if len(components) == 1:
            shape = [-(-side // 8) for side in planes[index].shape]
            mcus = [[(index, blocks[index][y][x])] for y, x in np.ndindex(*shape)]
        else:
            mcus = [
                [
                    (
                        index,
                        blocks[index][row * factors[index][1] + y][column * factors[index][0] + x],
                    )
                    for index in components
                    for y, x in np.ndindex(*factors[index][::-1])
                ]
                for row, column in np.ndindex(rows, columns)
            ]
        data += scan_bytes(scan, mcus, restarts[number % len(restarts)], shortest)
    return data + b"\xff\xd9"
