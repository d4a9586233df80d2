/* hold SECONDS: takes 1 GiB of a GPU and fills it, says how many GPUs CUDA sees, and waits. Needs only the driver. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CALL(name, types, ...) ((int(*) types)dlsym(cuda, #name))(__VA_ARGS__)

int main(int argc, char **argv) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context;
    size_t memory, size = 1 << 30;
    int count = 0;
    char last = 0;
    if (cuda && CALL(cuInit, (unsigned), 0) == 0) {
        int error = CALL(cuDeviceGetCount, (int *), &count);
        if (!error) error = CALL(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
        if (!error) error = CALL(cuCtxSetCurrent, (void *), context);
        if (!error) error = CALL(cuMemAlloc_v2, (size_t *, size_t), &memory, size);
        if (!error) error = CALL(cuMemsetD8_v2, (size_t, char, size_t), memory, 42, size);
        if (!error) error = CALL(cuMemcpyDtoH_v2, (void *, size_t, size_t), &last, memory + size - 1, 1);
        if (error || last != 42) {
            printf("CUDA error %d, and the memory holds %d\n", error, last);
            return 1;
        }
    }
    printf("sees %d as pid %d\n", count, getpid());
    fflush(stdout);
    return sleep(argc > 1 ? atoi(argv[1]) : 0);
}
