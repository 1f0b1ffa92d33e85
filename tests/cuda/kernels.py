"""The CUDA C that the tests launch."""

AXPY = """
extern "C" __global__ void axpy(float a, const float* x, const float* y, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = a * x[i] + y[i];
}
"""

WILD_WRITE = """
extern "C" __global__ void wild_write(long long address) { *(volatile int*)address = 1; }
"""
