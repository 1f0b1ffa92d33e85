/* Stands in for libnvidia-ml.so.1 under the real nvidia-ml-py.
 *
 * GPU 0 tells everything. GPU 1 withholds what a container or MIG would, and GPU 2 has fallen off
 * the bus. Their PCI order is the reverse of the simulated CuPy's, as CUDA_VISIBLE_DEVICES can make
 * it. FAKE_NVML_PID is a process to list; FAKE_NVML_INIT, the result of initialising; and
 * FAKE_NVML_OLD makes it a driver without the second version of the memory query.
 */
#include <stdio.h>
#include <stdlib.h>

enum { OK = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, NO_PERMISSION = 4, TOO_SMALL = 7,
       NO_FUNCTION = 13, LOST = 15 };
#define MIB (1ULL << 20)

typedef unsigned long long Bytes;
typedef struct { int index; } Gpu;
typedef struct { Bytes total, free, used; } Memory;
typedef struct { unsigned version; Bytes total, reserved, free, used; } Memory2;
typedef struct { unsigned gpu, memory; } Rates;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char busId[32]; } Pci;
typedef struct { unsigned pid; Bytes used; unsigned gpuInstance, computeInstance; } Process;

static Gpu gpus[] = {{0}, {1}};
static int users;

static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

int nvmlInitWithFlags(unsigned flags) {
    int result = setting("FAKE_NVML_INIT");
    users += result == OK;
    return result;
}
int nvmlShutdown(void) { return users ? (users--, OK) : UNINITIALIZED; }
const char *nvmlErrorString(int code) { return "a fake error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "555.42.06");
    return OK;
}
int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 3;
    return users ? OK : UNINITIALIZED;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
    if (index > 1) return LOST;
    *gpu = &gpus[index];
    return OK;
}
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "Fake [bold]%d", gpu->index);
    return OK;
}
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "GPU-fake-%d", gpu->index);
    return OK;
}
int nvmlDeviceGetPciInfo_v3(Gpu *gpu, Pci *pci) {
    snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", 2 - gpu->index);
    return OK;
}
int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *memory) {
    if (gpu->index) return NO_PERMISSION;
    *memory = (Memory){16384 * MIB, 12800 * MIB, 3584 * MIB};
    return OK;
}
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, Memory2 *memory) {
    if (setting("FAKE_NVML_OLD")) return NO_FUNCTION;
    if (gpu->index) return NO_PERMISSION;
    *memory = (Memory2){memory->version, 16384 * MIB, 512 * MIB, 12800 * MIB, 3072 * MIB};
    return OK;
}
int nvmlDeviceGetUtilizationRates(Gpu *gpu, Rates *rates) {
    if (gpu->index) return NOT_SUPPORTED;
    *rates = (Rates){87, 40};
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, Process *processes) {
    unsigned room = *count;
    if (gpu->index) return NO_PERMISSION;
    *count = 2;
    if (room < 2) return TOO_SMALL;
    processes[0] = (Process){4194305, (Bytes)-1}; /* beyond any real pid, with its use withheld */
    processes[1] = (Process){setting("FAKE_NVML_PID"), 2048 * MIB};
    return OK;
}
