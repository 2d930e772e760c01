import math

import pytest
from hypothesis import given, strategies as st

from roofcast.roofline.step.interpolation import curve, lines


@given(st.integers(1, 10**5), st.floats(0, 10**6))
def test_tables_reproduce_a_bilinear_function(count, context):
    assert curve(lambda n: 3 + 2 * n)(count) == pytest.approx(3 + 2 * count)
    intercept, slope = lines(lambda n, c: 5 + n * (1 + c))(count, int(context).bit_length())
    assert intercept + slope * int(context) == pytest.approx(5 + count * (1 + int(context)))


def test_tables_keep_the_stair_at_a_tile_edge():
    tiles = curve(lambda rows: math.ceil(rows / 128))
    assert (tiles(256), tiles(257), tiles(300)) == (2, 3, 3)
