#define _GNU_SOURCE
#include "state.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* In a clients file, each pid has a range of this many bytes. The lock on byte 0 serializes updates. */
#define RANGE ((off_t)1 << 32)

static const char *build_path(int device, const char *name) {
    static __thread char path[PATH_MAX];
    if (device == MACHINE) snprintf(path, sizeof path, "%s/%s", getenv("SIMULATED_GPU"), name);
    else snprintf(path, sizeof path, "%s/gpu%d/%s", getenv("SIMULATED_GPU"), device, name);
    return path;
}

long get_file_size(int device, const char *name) {
    struct stat status;
    return stat(build_path(device, name), &status) ? -1 : status.st_size;
}

int has_file(int device, const char *name) { return get_file_size(device, name) >= 0; }

int count_devices(void) {
    int count = 0;
    while (count < MAX_DEVICES && has_file(count, "memory_mb")) count++;
    return count;
}

double read_number(int device, const char *name) {
    double number = 0;
    FILE *file = fopen(build_path(device, name), "re");
    if (!file || fscanf(file, "%lf", &number) != 1) abort();
    fclose(file);
    return number;
}

void append_to_file(int device, const char *name, const char *format, ...) {
    int descriptor = open(build_path(device, name), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    va_list arguments;
    va_start(arguments, format);
    vdprintf(descriptor, format, arguments);
    va_end(arguments);
    close(descriptor);
}

void simulate_latency(double milliseconds) {
    long nanoseconds = milliseconds * read_number(MACHINE, "scale") * 1e6;
    struct timespec remaining = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    while (nanosleep(&remaining, &remaining)) {}
}

static int open_lock_file(int device) {
    static int descriptors[MAX_DEVICES + 1];
    int *descriptor = &descriptors[device + 1];
    const char *name = device == MACHINE ? "driver" : "clients";
    if (!*descriptor) *descriptor = open(build_path(device, name), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*descriptor < 0) abort();
    return *descriptor;
}

static void set_lock(int device, short type, off_t start, off_t length) {
    struct flock lock = {.l_type = type, .l_start = start, .l_len = length};
    while (fcntl(open_lock_file(device), F_SETLKW, &lock)) {}
}

/* Unlike F_GETLK, F_OFD_GETLK sees this process's own locks too. */
static int find_lock(int device, off_t start, off_t length, struct flock *lock) {
    *lock = (struct flock){.l_type = F_WRLCK, .l_start = start, .l_len = length};
    return length > 0 && !fcntl(open_lock_file(device), F_OFD_GETLK, lock) && lock->l_type != F_UNLCK;
}

void lock_driver(int byte, short type) { set_lock(MACHINE, type, byte, 1); }

/* The kernel reports any one lock in a range, so the search recurses on both sides of it. */
static int collect_clients(int device, off_t start, off_t end, Client *clients, int count) {
    struct flock lock;
    if (count == MAX_CLIENTS || !find_lock(device, start, end - start, &lock)) return count;
    clients[count] = (Client){lock.l_pid, lock.l_len};
    count = collect_clients(device, start, lock.l_start, clients, count + 1);
    return collect_clients(device, lock.l_start + RANGE, end, clients, count);
}

int list_clients(int device, Client *clients) { return collect_clients(device, RANGE, RANGE << 24, clients, 0); }

long get_free_megabytes(int device) {
    Client clients[MAX_CLIENTS];
    long remaining = read_number(device, "memory_mb");
    for (int count = list_clients(device, clients); count--;) remaining -= clients[count].megabytes;
    return remaining;
}

int reserve_megabytes(int device, long megabytes) {
    struct flock own;
    off_t start = getpid() * RANGE;
    set_lock(device, F_WRLCK, 0, 1);
    int fits = megabytes <= get_free_megabytes(device) + (find_lock(device, start, RANGE, &own) ? own.l_len : 0);
    if (fits) {
        set_lock(device, F_WRLCK, start, megabytes);
        set_lock(device, F_UNLCK, start + megabytes, RANGE - megabytes);
    }
    set_lock(device, F_UNLCK, 0, 1);
    return fits;
}

/* As `nvidia-smi --gpu-reset`: it fails while any process has a context on the device, or has NVML open. */
int simulated_reset(int device) {
    Client clients[MAX_CLIENTS];
    struct flock lock;
    if (list_clients(device, clients) || find_lock(MACHINE, NVML_OPEN, 1, &lock)) return 1;
    unlink(build_path(device, "wedged"));
    return 0;
}
