"""What moves the data: MPI or gloo for control messages and CPU tensors, NCCL for GPU tensors."""
