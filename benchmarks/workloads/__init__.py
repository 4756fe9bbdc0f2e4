"""The workloads. Each `measure_*` function takes a `Measurement` and returns a `Sample`."""
