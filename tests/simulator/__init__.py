"""Runs the files in kernels_cu/ on the host under hostile schedules. See docs/testing.md."""
