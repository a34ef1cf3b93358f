"""A linear layer on one-hot codes, as a sum of rows of its table, and the search for observations that repeat."""

import numpy as np

from sb3_ais.backends.kernels.maths import F
from sb3_ais.backends.kernels.native import Kernel, Matrix, Vector


@Kernel
def add_rows(
    first: int, last: int, ids: Matrix, entries: Matrix, skipped: int, table: Matrix, places: Matrix, out: Matrix,
    strays: Vector,
) -> None:  # fmt: skip
    """
    Add to ``out`` the table's row for each id, unless it is the ``skipped`` category.

    :param entries: Three rows: each entry's lowest id, its number of categories, and its first row in the table
    :param places: Gets the number of those rows, and then the rows
    :param strays: Is set if an id is out of range
    """
    lowest, counts, starts = entries[0], entries[1], entries[2]
    for row in range(first, last):
        given, found, total, count, stray = ids[row], places[row], out[row], 0, False
        for entry in range(ids.width):  # With no branch, since none could be predicted
            category = given[entry] - lowest[entry]
            inside = (category >= 0) & (category < counts[entry])
            found[1 + count] = starts[entry] + category
            count += inside & (category != skipped)
            stray |= not inside
        found[0] = count
        if stray:
            strays[0] = 1
        for index in range(1, 1 + count - count % 4, 4):
            a, b, c, d = table[found[index]], table[found[index + 1]], table[found[index + 2]], table[found[index + 3]]
            for column in range(out.width):
                total[column] += a[column] + b[column] + c[column] + d[column]
        for index in range(1 + count - count % 4, 1 + count):
            a = table[found[index]]
            for column in range(out.width):
                total[column] += a[column]


@Kernel
def spread_rows(
    first: int, last: int, places: Matrix, grads: Matrix, height: int, table: Matrix, going_on: Vector
) -> None:
    """Sum the gradient of a table, from 0 unless ``going_on``."""
    for index in range(0 if going_on[0] else height):
        total = table[index]
        for column in range(table.width):
            total[column] = F(0)
    for row in range(first, last):
        found, grad = places[row], grads[row]
        for index in range(1, 1 + found[0]):
            total = table[found[index]]
            for column in range(table.width):
                total[column] += grad[column]


@Kernel
def find_distinct(
    first: int, last: int, length: int, rows: Matrix, seen: Vector, places: Vector, sources: Matrix
) -> None:
    """
    List the rows of bytes, (time * batch, size), that are new in their sequence. It takes all sequences at once.

    :param seen: Room for a hash table of four times ``length``
    :param places: Gets each as ``sequence * length + time``
    :param sources: Gets each step's index in that list, (time, batch)
    """
    count, size = 0, 4 * length
    for sequence in range(first, last):
        for slot in range(size):
            seen[slot] = -1
        for step in range(length):
            row, digest = rows[step * last + sequence], np.uint32(0)
            for index in range(rows.width):
                factor = np.uint32(np.uint32(index + 1) * np.uint32(0x9E3779B1))
                digest = np.uint32(digest + row[index] * (factor ^ (factor >> np.uint32(15))))
            slot = np.int64(digest) * size >> 32  # type: ignore[assignment]
            while seen[slot] >= 0:
                other, difference = rows[seen[slot] * last + sequence], np.uint8(0)
                for index in range(rows.width):
                    difference = np.uint8(difference | (row[index] ^ other[index]))
                if not difference:
                    break
                slot = slot + 1 if slot + 1 < size else 0
            if seen[slot] >= 0:
                sources[step][sequence] = sources[seen[slot]][sequence]
            else:
                seen[slot], places[count], sources[step][sequence] = step, sequence * length + step, count
                count += 1
