"""The choice of exact kernels. Its switches exist in CPU builds of torch too."""

import pytest
import torch

from latentcache.encoders.devices import without_tf32


def uses_tf32():
    """Return whether CUDA's matrix products and its convolutions would use TF32."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        return matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    return matmul.allow_tf32, cudnn.allow_tf32


@pytest.fixture(params=[False, True])
def is_allowed(request):
    """Whether the program allows TF32 in matrix products, as LeRobot's trainer does."""
    torch.backends.cuda.matmul.allow_tf32 = request.param
    yield request.param
    torch.backends.cuda.matmul.allow_tf32 = False


def test_tf32_is_off_within_the_block_and_restored_after_it(is_allowed):
    with without_tf32(torch.device("cuda")):
        assert uses_tf32() == (False, False)

    assert uses_tf32() == (is_allowed, True)
