/* fs.h: the jobs that read or write a whole file, and the file calls that need no worker. */
#pragma once

#include "fs/io.h"

extern PyMethodDef rl_read_functions[], rl_write_functions[], rl_stream_functions[];

/* Makes `fd` blocking and returns it as an int object. On failure, closes `fd` and returns NULL. */
PyObject *rl_file_to_python(int fd);

int rl_fs_exec(PyObject *module);
