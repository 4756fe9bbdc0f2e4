#include "os/file_access.h"

#include "os/descriptors.h"
#include "os/files.h"

#include <sys/ioctl.h>

PyObject *
rl_file_encode_name(PyObject *name)
{
    PyObject *encoded;
    return PyUnicode_FSConverter(name, &encoded) ? encoded : NULL;
}

static int
init_file(rl_file *file, int fd)
{
    struct stat file_status;
    if (fstat(fd, &file_status) < 0) {
        return -errno;
    }
    if (S_ISDIR(file_status.st_mode)) {
        return -EISDIR;
    }
    bool is_regular = S_ISREG(file_status.st_mode);
    rl_mount_probe(fd); /* Later calls on this mount may then need no worker. */
    *file = (rl_file){
        .fd = fd,
        .positional = is_regular || S_ISBLK(file_status.st_mode),
        .size = is_regular ? file_status.st_size : 0,
    };
    return 0;
}

static bool
is_fifo(const char *path)
{
    struct stat file_status;
    return stat(path, &file_status) == 0 && S_ISFIFO(file_status.st_mode);
}

int
rl_file_open(rl_file *file, const char *encoded_name, int flags)
{
    *file = (rl_file){.fd = -1};
    int fd = rl_file_open_timed(encoded_name, flags | RL_OPEN_FLAGS | O_NONBLOCK);
    if (fd < 0) {
        int error = errno;
        return error == EINTR || (error == ENXIO && is_fifo(encoded_name)) ? -EAGAIN : -error;
    }
    int status = init_file(file, fd);
    if (status < 0) {
        close(fd);
    }
    return status;
}

bool
rl_file_is_stream(const char *encoded_name)
{
    struct stat file_status;
    return stat(encoded_name, &file_status) == 0 &&
           (S_ISFIFO(file_status.st_mode) || S_ISCHR(file_status.st_mode));
}

void
rl_file_set_blocking(int fd)
{
    int is_nonblocking = 0;
    ioctl(fd, FIONBIO, &is_nonblocking);
}

int
rl_file_wait(const rl_file *file, bool for_writing, int timeout_ms)
{
    return rl_descriptor_wait(file->fd, for_writing, (uint64_t)timeout_ms * RL_MILLISECOND_NS);
}
