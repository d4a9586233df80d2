#include <cuda_runtime.h>

__global__ void saxpy_kernel(int count, float a, const float* x, float* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = a * x[i] + y[i];
}

// Replaces y by a * x + y. Returns null, or what went wrong.
extern "C" const char* saxpy(int count, float a, const float* x, float* y) {
    const int threads = 256;
    size_t bytes = count * sizeof(float);
    float* both = nullptr;
    cudaError_t error = cudaMalloc(&both, 2 * bytes);
    if (!error) error = cudaMemcpy(both, x, bytes, cudaMemcpyHostToDevice);
    if (!error) error = cudaMemcpy(both + count, y, bytes, cudaMemcpyHostToDevice);
    if (!error) {
        saxpy_kernel<<<(count + threads - 1) / threads, threads>>>(count, a, both, both + count);
        error = cudaGetLastError();
    }
    if (!error) error = cudaMemcpy(y, both + count, bytes, cudaMemcpyDeviceToHost);
    cudaFree(both);
    return error ? cudaGetErrorString(error) : nullptr;
}

extern "C" int cuda_version() { return CUDART_VERSION; }
