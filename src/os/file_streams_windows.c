#include "os/file_streams.h"

/* Windows lacks such a non-blocking call on pipes and consoles, so
 * reactorloop/_cpython/windows/files.py polls and uses a thread. */
Py_ssize_t
rl_stream_transfer(int Py_UNUSED(fd), void *Py_UNUSED(buffer), size_t Py_UNUSED(size),
                   bool Py_UNUSED(is_write))
{
    return -ENOSYS;
}
