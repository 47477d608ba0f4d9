"""A program that opens the first visible GPU and prints its UUID, or fails with the driver's error number."""

import ctypes
import sys
import uuid


def main() -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    name = ctypes.create_string_buffer(16)
    error = driver.cuInit(0)
    error = error or driver.cuDeviceGet(ctypes.byref(device), 0)
    error = error or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    error = error or driver.cuDeviceGetUuid(name, device)
    if error:
        sys.exit(f"CUDA error {error}")
    print(f"GPU-{uuid.UUID(bytes=name.raw)}")


if __name__ == "__main__":
    main()
