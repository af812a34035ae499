"""NVML, CDI and what the driver logs."""
