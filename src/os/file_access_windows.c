/* These use the C library, as the built-in open() does, so that names and errors match. */
#include "os/file_access.h"

#include <sys/stat.h>
#include <windows.h>

#define PEEK_INTERVAL_MS 1

PyObject *
rl_file_encode_name(PyObject *name)
{
    PyObject *text;
    if (!PyUnicode_FSDecoder(name, &text)) {
        return NULL;
    }
    Py_ssize_t length;
    wchar_t *wide = PyUnicode_AsWideCharString(text, &length);
    Py_DECREF(text);
    PyObject *encoded =
        wide ? PyBytes_FromStringAndSize((char *)wide, (length + 1) * (int)sizeof *wide) : NULL;
    PyMem_Free(wide);
    return encoded;
}

int
rl_file_open(rl_file *file, const char *encoded_name, int flags)
{
    int fd = _wopen((const wchar_t *)encoded_name, flags | RL_OPEN_FLAGS, _S_IREAD | _S_IWRITE);
    if (fd < 0) {
        return errno == EAGAIN ? -EIO : -errno;
    }
    HANDLE handle = (HANDLE)_get_osfhandle(fd);
    LARGE_INTEGER size;
    bool is_disk = GetFileType(handle) == FILE_TYPE_DISK;
    *file = (rl_file){
        .fd = fd,
        .positional = is_disk,
        .size = is_disk && GetFileSizeEx(handle, &size) ? size.QuadPart : 0,
    };
    return 0;
}

/* Tests only the name, because querying a named pipe connects to it. */
bool
rl_file_is_stream(const char *encoded_name)
{
    const wchar_t *name = (const wchar_t *)encoded_name;
    const wchar_t *share = wcsncmp(name, L"\\\\", 2) == 0 ? wcschr(name + 2, L'\\') : NULL;
    return share != NULL && _wcsnicmp(share, L"\\pipe\\", 6) == 0;
}

void
rl_file_set_blocking(int Py_UNUSED(fd))
{
}

/* Windows can poll only a pipe, and only for reading. Any other stream is reported as ready. */
int
rl_file_wait(const rl_file *file, bool for_writing, int Py_UNUSED(timeout_ms))
{
    DWORD available;
    if (for_writing ||
        !PeekNamedPipe((HANDLE)_get_osfhandle(file->fd), NULL, 0, NULL, &available, NULL) ||
        available > 0) {
        return 1;
    }
    Sleep(PEEK_INTERVAL_MS);
    return 0;
}
