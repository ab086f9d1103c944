"""What `topology`, `nccl` and `snapshot` learn about this node and its jobs."""
