#include "os/process_state.h"

#include "os/sockets.h"

#include <uv.h>

#if !RL_WINDOWS
#include <dirent.h>
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#endif
#if RL_LINUX
#include <linux/sockios.h>

/* glibc 2.32 and later clear this flag when the first thread is created. */
extern char __libc_single_threaded __attribute__((weak)); // NOLINT
#endif

int
rl_add_named_tuple(PyObject *module, PyStructSequence_Desc *description)
{
    PyTypeObject *type = PyStructSequence_NewType(description);
    int status = type == NULL ? -1 : PyModule_AddType(module, type);
    Py_XDECREF(type);
    return status;
}

void
rl_list_append_or_clear(PyObject **list, PyObject *item)
{
    if (item == NULL || PyList_Append(*list, item) < 0) {
        Py_CLEAR(*list);
    }
    Py_XDECREF(item);
}

int
rl_process_count_threads(void)
{
#if RL_LINUX
    if (&__libc_single_threaded != NULL && __libc_single_threaded) {
        return 1;
    }
    /* The directory has a link for each thread, and two more. */
    struct stat file_status;
    if (stat("/proc/self/task", &file_status) == 0 && file_status.st_nlink > 2) {
        return (int)file_status.st_nlink - 2;
    }
#endif
    return -1;
}

/* The next functions list child processes. */

#if !RL_WINDOWS
static bool
is_live_child(int pid)
{
    siginfo_t info = {0};
    return waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid == 0;
}

/* Appends one thread's live children to `*pids`. Returns false if the kernel does not list them. */
static bool
append_children(PyObject **pids, const char *thread_id)
{
    char path[PATH_MAX];
    PyOS_snprintf(path, sizeof path, "/proc/self/task/%s/children", thread_id);
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return false;
    }
    char pid_text[16];
    while (*pids != NULL && fscanf(file, "%15s", pid_text) == 1) {
        long pid = strtol(pid_text, NULL, 10);
        if (is_live_child((int)pid)) {
            rl_list_append_or_clear(pids, PyLong_FromLong(pid));
        }
    }
    (void)fclose(file);
    return true;
}
#endif

/* Returns the IDs of the children that have not exited, or None if the system cannot list them. */
static PyObject *
list_children(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
#if RL_WINDOWS
    Py_RETURN_NONE;
#else
    siginfo_t info;
    if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) < 0 && errno == ECHILD) {
        return PyList_New(0);
    }
    DIR *directory = opendir("/proc/self/task");
    if (directory == NULL) {
        Py_RETURN_NONE;
    }
    PyObject *pids = PyList_New(0);
    bool is_supported = false;
    for (struct dirent *entry = readdir(directory); entry != NULL; entry = readdir(directory)) {
        if (entry->d_name[0] != '.' && append_children(&pids, entry->d_name)) {
            is_supported = true;
        }
    }
    closedir(directory);
    if (pids != NULL && !is_supported) {
        Py_SETREF(pids, Py_NewRef(Py_None));
    }
    return pids;
#endif
}

/* The next functions list and classify descriptors. */

/* Returns the open descriptors. The list is empty if the system cannot list them. */
static PyObject *
list_descriptors(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *fds = PyList_New(0);
#if !RL_WINDOWS
    DIR *directory = opendir("/dev/fd");
    if (directory == NULL) {
        return fds;
    }
    for (struct dirent *entry = readdir(directory); entry != NULL; entry = readdir(directory)) {
        if (fds != NULL && entry->d_name[0] != '.') {
            rl_list_append_or_clear(&fds, PyLong_FromString(entry->d_name, NULL, 10));
        }
    }
    closedir(directory);
#endif
    return fds;
}

/* Returns the value of a socket-level option, or -1 on failure. */
static int
get_socket_option(int fd, int option)
{
    int value = 0;
    socklen_t size = sizeof value;
    return getsockopt(fd, SOL_SOCKET, option, (void *)&value, &size) == 0 ? value : -1;
}

static const char *
classify_socket(int fd, int type)
{
    struct sockaddr_storage peer = {0};
    socklen_t size = sizeof peer;
    if (getpeername(fd, (struct sockaddr *)&peer, &size) != 0) {
        /* macOS cannot report SO_ACCEPTCONN, so only a result of 0 excludes a listener. */
        return type == SOCK_STREAM && get_socket_option(fd, SO_ACCEPTCONN) != 0 ? "listener"
                                                                                : "other";
    }
    if (peer.ss_family != AF_UNIX) {
        return "connection";
    }
#if RL_LINUX
    struct ucred credentials;
    size = sizeof credentials;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size) == 0 &&
        credentials.pid == getpid()) {
        return "local";
    }
#endif
    return "connection";
}

static const char *
classify_descriptor(int fd)
{
    int type = get_socket_option(fd, SO_TYPE);
    if (type >= 0) {
        return classify_socket(fd, type);
    }
#if RL_LINUX
    char path[64], target[32] = "";
    PyOS_snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    if (readlink(path, target, sizeof target - 1) < 0) {
        return "other";
    }
    if (strcmp(target, "anon_inode:[eventfd]") == 0) {
        return "local";
    }
    if (strncmp(target, "pipe:", strlen("pipe:")) == 0) {
        return (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY ? "pipe_reader" : "pipe_writer";
    }
#endif
    return "other";
}

static PyStructSequence_Field descriptor_fields[] = {
    {"kind", NULL},
    {"inode", NULL},
    {"unacknowledged_bytes", NULL},
    {0},
};

static PyStructSequence_Desc descriptor_description = {"reactorloop._core.DescriptorState", NULL,
                                                       descriptor_fields, 3};

static PyObject *
get_descriptor_state(PyObject *module, PyObject *fd_object)
{
    int fd;
    if (!PyArg_Parse(fd_object, "i", &fd)) {
        return NULL;
    }
    unsigned long long inode = 0;
    int unacknowledged_bytes = 0;
#if RL_LINUX
    struct stat file_status;
    if (fstat(fd, &file_status) == 0) {
        inode = file_status.st_ino;
    }
    int unsent_bytes, queued_bytes;
    if (ioctl(fd, SIOCOUTQNSD, &unsent_bytes) == 0 && ioctl(fd, SIOCOUTQ, &queued_bytes) == 0) {
        unacknowledged_bytes = queued_bytes - unsent_bytes;
    }
#endif
    return PyObject_CallMethod(module, "DescriptorState", "((sKi))", classify_descriptor(fd), inode,
                               unacknowledged_bytes);
}

/* Returns the size of a stream socket's receive queue, or 0 for any other descriptor. Peeking
 * instead would consume a pending error. */
static PyObject *
count_unread_bytes(PyObject *Py_UNUSED(module), PyObject *fd_object)
{
    int fd;
    if (!PyArg_Parse(fd_object, "i", &fd)) {
        return NULL;
    }
    if (get_socket_option(fd, SO_TYPE) != SOCK_STREAM) {
        return PyLong_FromLong(0);
    }
#if RL_WINDOWS
    u_long unread_size = 0;
    ioctlsocket(fd, FIONREAD, &unread_size);
#else
    int unread_size = 0;
    ioctl(fd, FIONREAD, &unread_size);
#endif
    return PyLong_FromLong((long)unread_size);
}

/* sleep_milliseconds(duration): blocks the thread with the GIL released. */
static PyObject *
sleep_milliseconds(PyObject *Py_UNUSED(module), PyObject *duration)
{
    unsigned duration_ms;
    if (!PyArg_Parse(duration, "I", &duration_ms)) {
        return NULL;
    }
    PyThreadState *thread_state = PyEval_SaveThread();
    uv_sleep(duration_ms);
    PyEval_RestoreThread(thread_state);
    Py_RETURN_NONE;
}

/* Returns the unpatched value of time.time(). */
static PyObject *
get_real_wall_time(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyTime_t now;
    return PyTime_Time(&now) < 0 ? NULL : PyFloat_FromDouble(PyTime_AsSecondsDouble(now));
}

static PyMethodDef functions[] = {
    {"count_unread_bytes", count_unread_bytes, METH_O, NULL},
    {"get_descriptor_state", get_descriptor_state, METH_O, NULL},
    {"list_children", list_children, METH_NOARGS, NULL},
    {"list_descriptors", list_descriptors, METH_NOARGS, NULL},
    {"get_real_wall_time", get_real_wall_time, METH_NOARGS, NULL},
    {"sleep_milliseconds", sleep_milliseconds, METH_O, NULL},
    {0},
};

int
rl_process_state_exec(PyObject *module)
{
    if (rl_add_named_tuple(module, &descriptor_description) < 0 ||
        rl_thread_waits_exec(module) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}
