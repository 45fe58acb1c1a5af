"""The machinery under the API: compiler, arrays, streams, processes and NVSHMEM."""
