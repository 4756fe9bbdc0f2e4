#include "net/net.h"

#include "transport/io.h"

static PyObject *
get_unsent_byte_count(PyObject *Py_UNUSED(module), PyObject *fd_object)
{
    int fd;
    return PyArg_Parse(fd_object, "i", &fd) ? PyLong_FromLong(rl_socket_get_unsent_size(fd)) : NULL;
}

/* is_numeric_address(sock, address) returns whether `address` needs no name resolution. */
static PyObject *
is_numeric_address(PyObject *module, PyObject *args)
{
    PyObject *sock, *address;
    int family = PyArg_UnpackTuple(args, "is_numeric_address", 2, 2, &sock, &address)
                     ? rl_socket_get_attribute(PyModule_GetState(module), sock, "family")
                     : -2;
    if (family < -1) {
        return NULL;
    }
    rl_address_cache cache = {0};
    bool is_numeric = rl_address_from_object(address, family, &cache);
    Py_XDECREF(cache.object);
    return PyBool_FromLong(is_numeric);
}

/* Returns (local address, peer address) for a descriptor. */
static PyObject *
get_socket_addresses(PyObject *Py_UNUSED(module), PyObject *fd_object)
{
    int fd;
    PyObject *local_address =
        PyArg_Parse(fd_object, "i", &fd) ? rl_socket_get_address(fd, false, NULL) : NULL;
    return local_address == NULL
               ? NULL
               : Py_BuildValue("NN", local_address, rl_socket_get_address(fd, true, NULL));
}

static PyObject *
open_process_descriptor(PyObject *Py_UNUSED(module), PyObject *pid_object)
{
    int pid;
    return PyArg_Parse(pid_object, "i", &pid) ? PyLong_FromLong(rl_process_open_descriptor(pid))
                                              : NULL;
}

static PyMethodDef functions[] = {
    {"open_process_descriptor", open_process_descriptor, METH_O, NULL},
    {"get_socket_addresses", get_socket_addresses, METH_O, NULL},
    {"is_numeric_address", is_numeric_address, METH_VARARGS, NULL},
    {"get_unsent_byte_count", get_unsent_byte_count, METH_O, NULL},
    {0},
};

int
rl_net_exec(PyObject *module)
{
    if (rl_listener_exec(module) < 0 || rl_sock_call_exec(module) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}
