/* The part of CUDA's driver API that the probes and simulated_cuda.py call, with the latencies measured on an H100. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

#define INIT_MS 100
#define WARM_INIT_MS 11
#define CONTEXT_MS 180
#define CONTEXT_WITH_ONE_QUEUE_MS 70
#define CONTEXT_MB 522
/* Under MPS the kernel log names the server, which is no test's process. */
#define MPS_SERVER_PID 4194303

#define ERRORS(APPLY) \
    APPLY(INVALID_VALUE, 1) APPLY(OUT_OF_MEMORY, 2) APPLY(NOT_INITIALIZED, 3) APPLY(DEVICE_UNAVAILABLE, 46) \
    APPLY(NO_DEVICE, 100) APPLY(INVALID_DEVICE, 101) APPLY(INVALID_CONTEXT, 201) APPLY(NOT_FOUND, 500) \
    APPLY(ILLEGAL_ADDRESS, 700) APPLY(ASSERT, 710) APPLY(MISALIGNED_ADDRESS, 716) APPLY(UNKNOWN, 999)
#define DEFINE(name, number) name = number,
enum { ERRORS(DEFINE) };
#define REQUIRE(condition, error) if (!(condition)) return error
#define TRY(call) do { int error = (call); if (error) return error; } while (0)

typedef struct { int device, sticky_error, caused_hang; long initial_fault_count, megabytes; } Context;

static pid_t initialized_pid;
static int visible_count;
static Context contexts[MAX_DEVICES], *current;
static const char *const kernels[] = {"probe", "nothing", "writeOutOfBounds", "misalign", "failAssert", "wedge"};

int cuGetErrorName(int error, const char **name) {
#define NAME(text, number) if (error == number) { *name = "CUDA_ERROR_" #text; return 0; }
    ERRORS(NAME)
    return INVALID_VALUE;
}

static int find_device(const char *token) {
    char name[64];
    for (int device = 0; device < count_devices(); device++) {
        sprintf(name, "%d", device);
        if (!strcmp(name, token)) return device;
        sprintf(name, UUID_FORMAT, device);
        if (!strncmp(name, token, strlen(token))) return device;
    }
    return -1;
}

int cuInit(unsigned flags) {
    REQUIRE(flags == 0, INVALID_VALUE);
    if (!initialized_pid) {
        Client clients[MAX_CLIENTS];
        int has_other_context = 0;
        /* The real driver keeps nodes in /dev open, which is how device usage is detected. */
        open("/dev/full", O_RDONLY | O_CLOEXEC);
        char *list = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7");
        for (char *token; visible_count < MAX_DEVICES && (token = strsep(&list, ",")) && *token; visible_count++) {
            if ((contexts[visible_count].device = find_device(token)) < 0) break;
            has_other_context |= list_clients(contexts[visible_count].device, clients);
        }
        simulate_latency(has_other_context ? WARM_INIT_MS : INIT_MS);
        initialized_pid = getpid();
    }
    /* As with the real driver, a fork of a process that has started CUDA cannot use it. */
    REQUIRE(initialized_pid == getpid(), NOT_INITIALIZED);
    return visible_count ? 0 : NO_DEVICE;
}

static int check_ordinal(int ordinal) {
    REQUIRE(initialized_pid == getpid(), NOT_INITIALIZED);
    return ordinal >= 0 && ordinal < visible_count ? 0 : INVALID_DEVICE;
}

int cuDeviceGetCount(int *count) { *count = visible_count; return check_ordinal(0); }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return check_ordinal(ordinal); }

int cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
    TRY(check_ordinal(ordinal));
    REQUIRE(attribute == 20 /* CU_DEVICE_ATTRIBUTE_COMPUTE_MODE */, INVALID_VALUE);
    *value = has_file(contexts[ordinal].device, "exclusive") ? 3 : 0;
    return 0;
}

static int is_mps_enabled(void) { return has_file(MACHINE, "mps/control"); }

static int create_context(Context *context) {
    Client clients[MAX_CLIENTS];
    int device = context->device, queues = atoi(getenv("CUDA_DEVICE_MAX_CONNECTIONS") ?: "8");
    REQUIRE(!has_file(device, "wedged"), DEVICE_UNAVAILABLE);
    REQUIRE(!has_file(device, "exclusive") || is_mps_enabled() || !list_clients(device, clients), DEVICE_UNAVAILABLE);
    simulate_latency(queues == 1 ? CONTEXT_WITH_ONE_QUEUE_MS : CONTEXT_MS);
    REQUIRE(reserve_megabytes(device, CONTEXT_MB), OUT_OF_MEMORY);
    context->megabytes = CONTEXT_MB;
    context->initial_fault_count = get_file_size(device, "faults");
    append_to_file(MACHINE, "contexts", "%d %d %d\n", getpid(), device, queues);
    return 0;
}

int cuDevicePrimaryCtxRetain(Context **context, int ordinal) {
    TRY(check_ordinal(ordinal));
    *context = &contexts[ordinal];
    if ((*context)->megabytes) return 0;
    lock_driver(CREATING_CONTEXT, F_WRLCK);
    int error = create_context(*context);
    lock_driver(CREATING_CONTEXT, F_UNLCK);
    return error;
}

int cuCtxSetCurrent(Context *context) {
    REQUIRE(context >= contexts && context < contexts + visible_count, INVALID_CONTEXT);
    current = context;
    return 0;
}

int cuCtxSynchronize(void) {
    TRY(check_ordinal(0));
    REQUIRE(current, INVALID_CONTEXT);
    TRY(current->sticky_error);
    if (is_mps_enabled())
        REQUIRE(get_file_size(current->device, "faults") == current->initial_fault_count, ILLEGAL_ADDRESS);
    REQUIRE(current->caused_hang || !has_file(current->device, "wedged"), UNKNOWN);
    return 0;
}

/* Device memory is host memory that costs nothing until it is written. Its size is kept in the page before it. */
#define PAGE 4096
static long convert_to_megabytes(size_t size) { return size >> 20; }

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    TRY(cuCtxSynchronize());
    REQUIRE(reserve_megabytes(current->device, current->megabytes + convert_to_megabytes(size)), OUT_OF_MEMORY);
    current->megabytes += convert_to_megabytes(size);
    size_t *block = mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    *block = size;
    *address = (uintptr_t)block + PAGE;
    return 0;
}

int cuMemFree_v2(uint64_t address) {
    TRY(cuCtxSynchronize());
    size_t *block = (size_t *)(address - PAGE);
    reserve_megabytes(current->device, current->megabytes -= convert_to_megabytes(*block));
    return munmap(block, PAGE + *block);
}

static int copy_memory(void *to, const void *from, size_t size) {
    TRY(cuCtxSynchronize());
    memcpy(to, from, size);
    return 0;
}

int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size) { return copy_memory((void *)to, from, size); }
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) { return copy_memory(to, (void *)from, size); }

/* A module is its source text. It contains each entry of `kernels` that occurs in the text. */
int cuModuleLoadData(char **module, const char *text) { *module = strdup(text); return cuCtxSynchronize(); }

int cuModuleGetFunction(const char **function, const char *module, const char *name) {
    for (size_t index = 0; index < sizeof kernels / sizeof *kernels; index++)
        if (!strcmp(*function = kernels[index], name) && strstr(module, name)) return 0;
    return NOT_FOUND;
}

static void log_xid(int number, pid_t pid, const char *text) {
    char process[40] = "";
    if (pid) sprintf(process, "pid=%d, name=python3, ", is_mps_enabled() ? MPS_SERVER_PID : pid);
    append_to_file(MACHINE, "kernel.log", "NVRM: Xid (PCI:0000:%02x:00): %d, %s%s\n", FIRST_BUS + current->device,
                   number, process, text);
}

static pid_t find_other_client(void) {
    Client clients[MAX_CLIENTS];
    for (int count = list_clients(current->device, clients); count--;)
        if (clients[count].pid != getpid()) return clients[count].pid;
    return 0;
}

static void raise_fault(int error, int xid, const char *text) {
    current->sticky_error = error;
    append_to_file(current->device, "faults", "x");
    log_xid(xid, getpid(), text);
}

/* A launch succeeds even if its kernel faults. The next call that waits for the device reports that. */
int cuLaunchKernel(const char *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **parameters, void **extra) {
    TRY(cuCtxSynchronize());
    REQUIRE(gy * gz * by * bz == 1 && !shared && !stream && !extra, INVALID_VALUE);
    if (has_file(current->device, "idle")) return 0;
    if (!strcmp(kernel, "probe")) {
        uint32_t *values = *(uint32_t **)parameters[0];
        for (unsigned index = 0; index < gx * bx; index++) values[index] = values[index] * 3 + index;
    } else if (!strcmp(kernel, "writeOutOfBounds")) {
        raise_fault(ILLEGAL_ADDRESS, 31,
                    "channel 0x0000000c, intr 00000000. MMU Fault: ENGINE GRAPHICS GPC1 GPCCLIENT_T1_8 "
                    "faulted @ 0x8391_4de00000. Fault is of type FAULT_PDE ACCESS_TYPE_VIRT_WRITE");
    } else if (!strcmp(kernel, "misalign")) {
        log_xid(13, find_other_client(), "Graphics SM Warp Exception on (GPC 1, TPC 4, SM 0): Misaligned Address");
        log_xid(13, find_other_client(), "Graphics Exception: ESR 0x519730=0x500000f 0x519734=0x0 0x519728=0x1f81fb60");
        simulate_latency(4);
        raise_fault(MISALIGNED_ADDRESS, 13, "Graphics Exception: channel 0x0000000a, Class 0000cbc0, Offset 00000000");
    } else if (!strcmp(kernel, "failAssert")) {
        raise_fault(ASSERT, 43, "channel 0x0000000b");
    } else if (!strcmp(kernel, "wedge")) {
        current->caused_hang = 1;
        append_to_file(current->device, "wedged", "");
    }
    return 0;
}
