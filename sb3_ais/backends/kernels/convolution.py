"""A convolution's way there, for acting. With a few images at a time torch spends most of it on repacking weights."""

from sb3_ais.backends.kernels.native import Kernel, Matrix, Vector, stack_space
from sb3_ais.backends.kernels.product import copy_floats, multiply_rows, rows_of

#: The most numbers in a window
MAX_WINDOW = 1024


@Kernel
def frame(first: int, last: int, images: Matrix, factor: Vector, lines: Vector, width: int, out: Matrix) -> None:
    """Scale each line of an image, and write it from its place in ``lines`` on."""
    for row in range(first, last):
        source, target, gain = images[row], out[row], factor[0]
        for line in range(images.width // width):
            start = lines[line]
            for column in range(width):
                target[start + column] = gain * source[line * width + column]


@Kernel
def convolve(
    first: int, last: int, images: Matrix, corners: Vector, n_windows: int, runs: Vector, n_runs: int, run: int,
    panels: Matrix, bias: Matrix, out: Matrix,
) -> None:  # fmt: skip
    """
    The outputs have their channels last.

    :param corners: The bytes from an image's start to that of each window
    :param runs: Those from there to each of the window's runs of adjacent numbers
    :param run: How many numbers a run has
    """
    windows, stride = stack_space(24 * 4160), 64 * ((n_runs * run + 15) // 16 | 1)
    for row in range(first, last):
        for top in range(0, n_windows, 24):
            count = min(24, n_windows - top)
            for index in range(count):
                source, target = images.address + row * images.stride + corners[top + index], windows + index * stride
                for part in range(n_runs):
                    if run == 8:  # As a constant it is one move
                        copy_floats(source + runs[part], target + 32 * part, 8)
                    else:
                        copy_floats(source + runs[part], target + 4 * run * part, run)
            sums = out.address + row * out.stride + 4 * bias.width * top, 4 * bias.width
            multiply_rows(count, (windows, stride), panels, rows_of(bias, 0, 0), sums, bias.width, False)
