from tests.backends.cpu.conftest import always_shared, enough_cores
from tests.vision.conftest import device, to_device

__all__ = ["always_shared", "device", "enough_cores", "to_device"]
