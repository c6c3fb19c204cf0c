/* The state that the processes on a simulated host share, in the directory that SIMULATED_GPU names.

   scale               multiplies every latency
   kernel.log          gets the Xid lines
   mps/control         exists while MPS is on
   contexts            gets a line "PID DEVICE QUEUES" for each context that is created
   driver              its first byte is locked while a context is being created, its second while NVML is open
   gpuN/memory_mb      the size of device N
   gpuN/exclusive      exists in the exclusive-process compute mode
   gpuN/wedged         exists while the device refuses all work
   gpuN/idle           exists while the device accepts kernels and runs none
   gpuN/faults         grows by a byte at each fault
   gpuN/clients        a process that holds M megabytes has M bytes locked here

   The kernel drops a process's locks when it dies, so its memory is freed as on a real device. It also drops
   them when the process closes any descriptor of the file, so the files with locks are never closed. */
#pragma once
#include <stdint.h>
#include <sys/types.h>

#define MAX_DEVICES 8
#define MAX_CLIENTS 256
#define UUID_FORMAT "GPU-%08d-51ab-51ab-51ab-51ab51ab51ab"
#define FIRST_BUS 0x3b
/* The device index of the files that belong to the host. */
#define MACHINE (-1)

enum { CREATING_CONTEXT, NVML_OPEN };
typedef struct { pid_t pid; long megabytes; } Client;

int count_devices(void);
int has_file(int device, const char *name);
long get_file_size(int device, const char *name);
double read_number(int device, const char *name);
void append_to_file(int device, const char *name, const char *format, ...);

void simulate_latency(double milliseconds);
/* `type` is F_RDLCK, F_WRLCK or F_UNLCK. */
void lock_driver(int byte, short type);
int list_clients(int device, Client *clients);
long get_free_megabytes(int device);
/* Set this process's usage of `device` to `megabytes`. Return 0 if not enough memory is free. */
int reserve_megabytes(int device, long megabytes);
