import pytest
import torch

from nemo_distill.losses import products

_CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads wait for each other far longer than these small tensors take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["cpu", _CUDA])
def device(request):
    return request.param


@pytest.fixture(params=["native", "widened"])
def bf16_products(request, monkeypatch):
    """Both ways in which a CPU may multiply bf16, whichever this one would take, in several blocks."""
    monkeypatch.setattr(products, "cpu_multiplies", lambda dtype: dtype.itemsize > 2 or request.param == "native")
    monkeypatch.setattr(products, "_BLOCK", 48)
