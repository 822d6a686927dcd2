"""Devices' peak rates, against which model FLOPs utilisation (MFU) is measured."""

# NVIDIA's published dense bfloat16 TFLOP/s. The first name that the device's contains is taken.
_BFLOAT16_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
}


def peak_tflops(device_kind: str, dtype: str) -> float | None:
    """float32 matmuls run as TF32 on these GPUs, at half the rate."""
    rate = next((rate for name, rate in _BFLOAT16_TFLOPS.items() if name in device_kind), None)
    return rate and rate / (2 if dtype == "float32" else 1)
