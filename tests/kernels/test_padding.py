import numpy as np
import pytest
from ctprep.kernels.resampling.padding import replace_padding
from references import noise


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_only_values_up_to_the_ceiling_are_replaced(run, dtype):
    array = (noise((3, 4, 70)) * 7).astype(dtype)
    array[0, 0, :2] = -1500, -1499
    expected = np.where(array <= -1500, -1000, array)
    np.testing.assert_array_equal(run(lambda given: replace_padding(given.copy(), -1500, -1000), array), expected)
