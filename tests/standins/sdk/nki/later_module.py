"""A module that the emulator lacks, and that `import nki` does not load."""

import nki.language as nl


def tripled(x):
    return nl.later_scaled(x, 3)
