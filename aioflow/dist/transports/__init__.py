"""What moves the data: MPI for control messages and CPU tensors, NCCL for GPU tensors."""
