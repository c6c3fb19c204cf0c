/* The HIP functions that the probe calls, implemented on host memory. FAKE_HIP_FAULT is the name of a function that
   fails, "idle" for a device that skips its kernels, "full" for one without free memory, or "absent" for no device. */
#include <stdlib.h>
#include <string.h>

static int has_fault(const char *name) { return getenv("FAKE_HIP_FAULT") && !strcmp(getenv("FAKE_HIP_FAULT"), name); }
#define CALL(body) { if (has_fault(__func__)) return 700; body; return 0; }

const char *hipGetErrorName(int error) { return "FAKE_ERROR"; }
int hipGetDeviceCount(int *count) CALL(*count = has_fault("absent") ? 0 : 2)
int hipSetDevice(int device) CALL()
int hipDeviceSynchronize(void) CALL()
int hipMalloc(void **out, size_t size) CALL(if (has_fault("full")) return 2; *out = calloc(1, size))
int hipMemcpyHtoD(void *target, void *source, size_t size) CALL(memcpy(target, source, size))
int hipMemcpyDtoD(void *target, void *source, size_t size) CALL(memcpy(target, source, size))
int hipMemcpyDtoH(void *target, void *source, size_t size) CALL(memcpy(target, source, size))
int hipMemsetD32(int *target, int value, size_t count) CALL(while (count-- && !has_fault("idle")) *target++ = value)
