import numpy as np
import pytest
import torch

from unickpt.core.dtypes import NUMPY, assign, to_numeric, to_user_array


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2"])
def test_casts_round_as_torch_does(dtype):
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    lowers = np.uint32([0, 1, 0x0FFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (upper[:, None] | lowers).view(np.float32)
    out = np.empty(values.shape, NUMPY[dtype])
    assign(out, values)
    expected = torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(to_numeric(out), expected)
    assert to_user_array(out).dtype.name == dtype
