"""Where kernel tests run: on the card if there is one, otherwise in Triton's interpreter."""

import shutil


def _has_gpu():
    if not shutil.which("nvidia-smi"):
        return False  # without the second that importing torch takes
    import torch

    return torch.cuda.is_available()


HAS_GPU = _has_gpu()
DEVICE = "cuda" if HAS_GPU else "cpu"
