"""A platform for vLLM 0.36 that needs no device. Everything but the model's forward pass is then vLLM's own."""

import torch  # noqa: F401 (vLLM's platform module needs it imported)
from vllm.platforms.interface import Platform, PlatformEnum


class TimedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    import_kernels = classmethod(lambda cls: None)
    update_block_size_for_backend = classmethod(lambda cls, config: None)
    is_pin_memory_available = classmethod(lambda cls: False)
    get_device_name = classmethod(lambda cls, device_id=0: "timed")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 48 * 2**30)

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "timed_worker.TimedWorker"
