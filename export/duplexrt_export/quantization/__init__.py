"""Weight quantization and its calibration."""
