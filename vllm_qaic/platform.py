from vllm.platforms.interface import Platform, PlatformEnum


class QaicPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "qaic"
    device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False
