"""A CUDA card that is not there, on which roofcast's own commands run unchanged. docs/rehearsal.md says what it shows.

STAND_IN_CARD is a catalog id. STAND_IN_DRIVER is the driver's version, and STAND_IN_CUDA the CUDA that torch claims to
have been built with, which is empty for a CPU build.
"""

import os

from roofcast.catalog.gpus import find_gpu
from roofcast.probes.harness.host import HOST

from . import cuda_api, nvml, tensors, triton_driver
from .card import Card


def install():
    card = Card(
        find_gpu(os.environ["STAND_IN_CARD"]),
        driver=os.environ.get("STAND_IN_DRIVER", "580.95.05"),
        cuda=os.environ.get("STAND_IN_CUDA", "13.0") or None,
    )
    for part in (nvml, cuda_api, triton_driver, tensors):
        part.install(card)
    HOST.now, HOST.sleep, HOST.measuring = card.now, card.spend, card.measuring
