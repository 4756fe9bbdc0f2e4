/* Reports the system call in which each other thread of the process is blocked. Linux only.
 *
 * /proc/self/task/ID/syscall holds the call's number and arguments. An argument that is a pointer
 * is read through /proc/self/mem, which fails safely if the thread has exited. The threads are
 * sampled one after another, so a sample is valid only if no thread's CPU time changed meanwhile.
 * The GIL is released during the sample, so a thread that was waiting for it appears as running. */
#include "os/process_state.h"

#include "os/platform.h"

#if RL_LINUX
#include <dirent.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <math.h>
#include <poll.h>
#include <sys/syscall.h>

#define MAX_FDS_PER_WAIT 64
#define SYSCALL_ARGUMENT_COUNT 6

typedef struct {
    int thread_id;
    double cpu_seconds;
    const char *kind;        /* "lock", "io" or "other" */
    double timeout_seconds;  /* the remaining seconds, or the full duration of a relative timeout */
    double deadline_seconds; /* identifies a wait with an absolute timeout; otherwise 0 */
    int fd_count;
    int fds[MAX_FDS_PER_WAIT];
} thread_wait;

typedef enum { SAMPLE_VALID, SAMPLE_THREAD_RUNNING, SAMPLE_UNSUPPORTED } sample_result;

static double
convert_to_seconds(struct timespec time_spec)
{
    return (double)time_spec.tv_sec + (double)time_spec.tv_nsec / 1e9;
}

/* Returns the clock's value in seconds, or NAN on failure. */
static double
read_clock(clockid_t clock)
{
    struct timespec time_spec;
    return clock_gettime(clock, &time_spec) == 0 ? convert_to_seconds(time_spec) : NAN;
}

/* Derives the clock ID from the thread ID, because pthread_getcpuclockid() may crash for a thread
 * that has exited. */
static double
read_cpu_time(int thread_id)
{
    return read_clock((clockid_t)(~(unsigned)thread_id << 3 | 6));
}

static bool
read_thread_file(int thread_id, const char *name, char *buffer, size_t size)
{
    char path[64];
    PyOS_snprintf(path, sizeof path, "/proc/self/task/%d/%s", thread_id, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return false;
    }
    ssize_t length = read(fd, buffer, size - 1);
    close(fd);
    buffer[Py_MAX(length, 0)] = '\0';
    return length > 0;
}

static bool
read_memory(unsigned long address, void *buffer, size_t size)
{
    int fd = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return false;
    }
    ssize_t length = pread(fd, buffer, size, (off_t)address);
    close(fd);
    return length == (ssize_t)size;
}

/* Returns the timespec at `address` in seconds: infinity for NULL, and 0 if it is unreadable. */
static double
read_timeout(unsigned long address)
{
    struct timespec time_spec;
    if (address == 0) {
        return INFINITY;
    }
    return read_memory(address, &time_spec, sizeof time_spec) ? convert_to_seconds(time_spec) : 0;
}

static double
convert_timeout_ms(unsigned long argument)
{
    int timeout_ms = (int)argument;
    return timeout_ms < 0 ? INFINITY : timeout_ms / 1e3;
}

static void
decode_futex(thread_wait *wait, const unsigned long *arguments)
{
    int operation = (int)arguments[1];
    int command = operation & FUTEX_CMD_MASK;
    /* Another process can wake a futex that is not private. */
    if (!(operation & FUTEX_PRIVATE_FLAG) ||
        (command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET)) {
        return;
    }
    wait->kind = "lock";
    wait->timeout_seconds = read_timeout(arguments[3]);
    if (command == FUTEX_WAIT_BITSET) {
        wait->deadline_seconds = wait->timeout_seconds;
        wait->timeout_seconds -=
            read_clock(operation & FUTEX_CLOCK_REALTIME ? CLOCK_REALTIME : CLOCK_MONOTONIC);
    }
}

/* Appends the descriptors that `fd` watches, if it is an epoll instance. Returns false on failure,
 * or if `wait->fds` is full. */
static bool
append_watched_fds(thread_wait *wait, int fd)
{
    char path[64], line[256];
    PyOS_snprintf(path, sizeof path, "/proc/self/fdinfo/%d", fd);
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return false;
    }
    while (wait->fd_count < MAX_FDS_PER_WAIT && fgets(line, sizeof line, file) != NULL) {
        if (strncmp(line, "tfd:", strlen("tfd:")) == 0) {
            wait->fds[wait->fd_count++] = (int)strtol(line + strlen("tfd:"), NULL, 10);
        }
    }
    (void)fclose(file);
    return wait->fd_count < MAX_FDS_PER_WAIT;
}

static void
decode_poll(thread_wait *wait, const unsigned long *arguments, double timeout_seconds)
{
    struct pollfd entries[MAX_FDS_PER_WAIT];
    unsigned long entry_count = arguments[1];
    if (entry_count == 0 || entry_count > MAX_FDS_PER_WAIT ||
        !read_memory(arguments[0], entries, entry_count * sizeof *entries)) {
        return;
    }
    for (unsigned long i = 0; i < entry_count; i++) {
        int initial_count = wait->fd_count;
        /* A loop on the libuv back end polls an epoll instance. */
        if (!append_watched_fds(wait, entries[i].fd)) {
            return;
        }
        if (wait->fd_count == initial_count) {
            wait->fds[wait->fd_count++] = entries[i].fd;
        }
    }
    wait->kind = "io";
    wait->timeout_seconds = timeout_seconds;
}

static void
decode_epoll(thread_wait *wait, const unsigned long *arguments)
{
    if (append_watched_fds(wait, (int)arguments[0])) {
        wait->kind = "io";
        wait->timeout_seconds = convert_timeout_ms(arguments[3]);
    }
}

/* Leaves `wait->kind` as "other" for a sleep, and for any call that is not listed here. */
static void
decode_syscall(thread_wait *wait, long syscall_number, const unsigned long *arguments)
{
    switch (syscall_number) {
    case SYS_futex:
        decode_futex(wait, arguments);
        break;
    case SYS_accept4:
    case SYS_read:
    case SYS_recvfrom:
    case SYS_recvmsg:
        wait->kind = "io";
        wait->timeout_seconds = INFINITY;
        wait->fds[wait->fd_count++] = (int)arguments[0];
        break;
#ifdef SYS_poll
    case SYS_poll:
        decode_poll(wait, arguments, convert_timeout_ms(arguments[2]));
        break;
    case SYS_epoll_wait:
#endif
    case SYS_epoll_pwait:
        decode_epoll(wait, arguments);
        break;
    case SYS_ppoll:
        decode_poll(wait, arguments, read_timeout(arguments[2]));
        break;
    default:
        break;
    }
}

static sample_result
sample_thread(thread_wait *wait)
{
    char text[256];
    /* Any state but S counts as running: a page fault or disk wait ends without outside help. */
    const char *name_end = NULL;
    if (read_thread_file(wait->thread_id, "stat", text, sizeof text)) {
        name_end = strrchr(text, ')');
    }
    if (name_end == NULL || strncmp(name_end, ") S", 3) != 0) {
        return SAMPLE_THREAD_RUNNING;
    }
    if (!read_thread_file(wait->thread_id, "syscall", text, sizeof text)) {
        return isnan(read_cpu_time(wait->thread_id)) ? SAMPLE_THREAD_RUNNING : SAMPLE_UNSUPPORTED;
    }
    char *cursor;
    long syscall_number = strtol(text, &cursor, 10);
    if (cursor == text || syscall_number < 0) {
        return SAMPLE_THREAD_RUNNING;
    }
    unsigned long arguments[SYSCALL_ARGUMENT_COUNT];
    for (int i = 0; i < SYSCALL_ARGUMENT_COUNT; i++) {
        arguments[i] = strtoul(cursor, &cursor, 16);
    }
    decode_syscall(wait, syscall_number, arguments);
    return SAMPLE_VALID;
}

/* Fills `waits` with the other threads. Returns false unless there are `thread_count` of them. */
static bool
list_other_threads(thread_wait *waits, int thread_count)
{
    DIR *directory = opendir("/proc/self/task");
    if (directory == NULL) {
        return false;
    }
    int index = 0;
    long current_id = syscall(SYS_gettid);
    for (struct dirent *entry = readdir(directory); entry != NULL; entry = readdir(directory)) {
        int thread_id = (int)strtol(entry->d_name, NULL, 10);
        if (thread_id == 0 || thread_id == current_id) {
            continue;
        }
        if (index < thread_count) {
            waits[index] = (thread_wait){thread_id, read_cpu_time(thread_id), .kind = "other"};
        }
        index++;
    }
    closedir(directory);
    return index == thread_count;
}

/* No GIL needed. Fills `waits` with the system call of each of the `thread_count` other threads. */
static sample_result
sample_other_threads(thread_wait *waits, int thread_count)
{
    if (!list_other_threads(waits, thread_count)) {
        return SAMPLE_THREAD_RUNNING;
    }
    for (int i = 0; i < thread_count; i++) {
        sample_result result = sample_thread(&waits[i]);
        if (result != SAMPLE_VALID) {
            return result;
        }
    }
    for (int i = 0; i < thread_count; i++) {
        if (read_cpu_time(waits[i].thread_id) != waits[i].cpu_seconds) {
            return SAMPLE_THREAD_RUNNING;
        }
    }
    /* A listing omits a thread if the previous entry exits while the directory is being read. */
    return rl_process_count_threads() == thread_count + 1 ? SAMPLE_VALID : SAMPLE_THREAD_RUNNING;
}

static PyObject *
build_wait(PyObject *module, const thread_wait *wait)
{
    PyObject *fds = PyList_New(0);
    for (int i = 0; fds != NULL && i < wait->fd_count; i++) {
        rl_list_append_or_clear(&fds, PyLong_FromLong(wait->fds[i]));
    }
    if (fds == NULL) {
        return NULL;
    }
    return PyObject_CallMethod(module, "ThreadWait", "((isddN))", wait->thread_id, wait->kind,
                               wait->timeout_seconds, wait->deadline_seconds, fds);
}
#endif

/* Returns a ThreadWait for each other thread, or None if a thread is running. Raises
 * NotImplementedError if the system does not report the state of threads. */
static PyObject *
list_thread_waits(PyObject *module, PyObject *Py_UNUSED(unused))
{
#if RL_LINUX
    int thread_count = rl_process_count_threads() - 1;
    if (thread_count == 0) {
        return PyList_New(0);
    }
    if (thread_count > 0) {
        thread_wait *waits = PyMem_Calloc((size_t)thread_count, sizeof *waits);
        if (waits == NULL) {
            return PyErr_NoMemory();
        }
        PyThreadState *thread_state = PyEval_SaveThread();
        sample_result result = sample_other_threads(waits, thread_count);
        PyEval_RestoreThread(thread_state);
        PyObject *wait_list = result == SAMPLE_VALID ? PyList_New(0) : Py_NewRef(Py_None);
        for (int i = 0; result == SAMPLE_VALID && wait_list != NULL && i < thread_count; i++) {
            rl_list_append_or_clear(&wait_list, build_wait(module, &waits[i]));
        }
        PyMem_Free(waits);
        if (result != SAMPLE_UNSUPPORTED) {
            return wait_list;
        }
        Py_DECREF(wait_list);
    }
#else
    (void)module;
#endif
    return PyErr_Format(PyExc_NotImplementedError, "/proc/self/task/*/syscall is not readable");
}

/* Returns the CPU seconds that all other threads have used, or 0 on other systems than Linux. */
static PyObject *
get_other_threads_cpu_time(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
#if RL_LINUX
    double own_seconds = read_clock(CLOCK_THREAD_CPUTIME_ID);
    return PyFloat_FromDouble(read_clock(CLOCK_PROCESS_CPUTIME_ID) - own_seconds);
#else
    return PyFloat_FromDouble(0);
#endif
}

static PyStructSequence_Field wait_fields[] = {
    {"thread_id", NULL}, {"kind", NULL}, {"timeout", NULL}, {"deadline", NULL}, {"fds", NULL}, {0},
};

static PyStructSequence_Desc wait_description = {"reactorloop._core.ThreadWait", NULL, wait_fields,
                                                 5};

static PyMethodDef functions[] = {
    {"get_other_threads_cpu_time", get_other_threads_cpu_time, METH_NOARGS, NULL},
    {"list_thread_waits", list_thread_waits, METH_NOARGS, NULL},
    {0},
};

int
rl_thread_waits_exec(PyObject *module)
{
    if (rl_add_named_tuple(module, &wait_description) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}
