/* The part of NVML that detection and the memory meter call. The structures are laid out as in nvml.h. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "state.h"

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_FOUND = 6, INSUFFICIENT_SIZE };
#define REQUIRE(condition, error) if (!(condition)) return error

typedef struct { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; } PciInfo;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } Process;

/* A handle points at its device's number. */
static const int handles[MAX_DEVICES] = {0, 1, 2, 3, 4, 5, 6, 7};
static int open_count;

int nvmlInitWithFlags(unsigned flags) {
    open_count++;
    lock_driver(NVML_OPEN, F_RDLCK);
    return SUCCESS;
}

int nvmlShutdown(void) {
    REQUIRE(open_count, UNINITIALIZED);
    if (!--open_count) lock_driver(NVML_OPEN, F_UNLCK);
    return SUCCESS;
}

const char *nvmlErrorString(int error) { return "an error of the simulated NVML"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.0.simulated"); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = count_devices(); return open_count ? SUCCESS : UNINITIALIZED; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const int **handle) {
    REQUIRE(open_count, UNINITIALIZED);
    REQUIRE((int)index < count_devices(), INVALID_ARGUMENT);
    *handle = &handles[index];
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, const int **handle) {
    int index;
    return sscanf(uuid, UUID_FORMAT, &index) == 1 ? nvmlDeviceGetHandleByIndex_v2(index, handle) : NOT_FOUND;
}

int nvmlDeviceGetUUID(const int *device, char *text, unsigned size) {
    snprintf(text, size, UUID_FORMAT, *device);
    return SUCCESS;
}

int nvmlDeviceGetName(const int *device, char *text, unsigned size) {
    snprintf(text, size, "Simulated H100");
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(const int *device, PciInfo *info) {
    *info = (PciInfo){.bus = FIRST_BUS + *device};
    return SUCCESS;
}

int nvmlDeviceGetComputeMode(const int *device, int *mode) {
    *mode = has_file(*device, "exclusive") ? 3 : 0;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(const int *device, Memory *memory) {
    unsigned long long total = read_number(*device, "memory_mb"), remaining = get_free_megabytes(*device);
    *memory = (Memory){total << 20, remaining << 20, (total - remaining) << 20};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(const int *device, unsigned *count, Process *processes) {
    Client clients[MAX_CLIENTS];
    unsigned capacity = *count;
    *count = list_clients(*device, clients);
    REQUIRE(*count <= capacity, INSUFFICIENT_SIZE);
    for (unsigned index = 0; index < *count; index++)
        processes[index] = (Process){clients[index].pid, (unsigned long long)clients[index].megabytes << 20, -1, -1};
    return SUCCESS;
}
