/* net.h: listeners, the sock_* calls, and queries about sockets and child processes. */
#pragma once

#include "python/compat.h"

int rl_net_exec(PyObject *module);

/* Called by rl_net_exec. */
int rl_listener_exec(PyObject *module);
int rl_sock_call_exec(PyObject *module);
