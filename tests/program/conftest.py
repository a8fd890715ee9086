from tests.device.conftest import device, gpu, strict

__all__ = ["device", "gpu", "strict"]
