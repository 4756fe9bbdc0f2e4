#include "os/address.h"

/* inet_ntop uses printf, which costs more than creating all the Python objects. */
static PyObject *
format_ipv4(const struct in_addr *host)
{
    char text[INET_ADDRSTRLEN], *end = text;
    for (int i = 0; i < 4; i++) {
        unsigned octet = ((const unsigned char *)host)[i];
        if (octet >= 100) {
            *end++ = (char)('0' + octet / 100);
        }
        if (octet >= 10) {
            *end++ = (char)('0' + octet / 10 % 10);
        }
        *end++ = (char)('0' + octet % 10);
        *end++ = '.';
    }
    return PyUnicode_FromStringAndSize(text, end - text - 1);
}

static PyObject *
convert_address(const rl_address *address)
{
    if (address->size == 0) {
        Py_RETURN_NONE;
    }
    if (address->any.sa_family == AF_INET) {
        return Py_BuildValue("Ni", format_ipv4(&address->ipv4.sin_addr),
                             ntohs(address->ipv4.sin_port));
    }
    if (address->any.sa_family == AF_INET6) {
        const struct sockaddr_in6 *ipv6 = &address->ipv6;
        char text[INET6_ADDRSTRLEN];
        inet_ntop(AF_INET6, &ipv6->sin6_addr, text, sizeof text);
        return Py_BuildValue("siII", text, ntohs(ipv6->sin6_port), ntohl(ipv6->sin6_flowinfo),
                             ipv6->sin6_scope_id);
    }
    const char *path = address->local.sun_path;
    size_t size = Py_MIN((size_t)address->size, sizeof address->local);
    size -= Py_MIN(size, offsetof(struct sockaddr_un, sun_path));
#ifdef __linux__
    if (size > 0 && path[0] == '\0') { /* a name in the abstract namespace */
        return PyBytes_FromStringAndSize(path, (Py_ssize_t)size);
    }
#endif
    return PyUnicode_DecodeFSDefaultAndSize(path, (Py_ssize_t)strnlen(path, size));
}

PyObject *
rl_address_to_object(const rl_address *address, rl_address_cache *cache)
{
    if (cache != NULL && cache->object != NULL && cache->address.size == address->size &&
        memcmp(&cache->address.any, &address->any,
               Py_MIN((size_t)address->size, sizeof address->local)) == 0) {
        return Py_NewRef(cache->object);
    }
    PyObject *object = convert_address(address);
    if (cache != NULL && object != NULL) {
        cache->address = *address;
        Py_XSETREF(cache->object, Py_NewRef(object));
    }
    return object;
}

PyObject *
rl_socket_get_address(int fd, bool is_peer, rl_address_cache *cache)
{
    rl_address address = RL_EMPTY_ADDRESS;
    int status = is_peer ? getpeername(fd, &address.any, &address.size)
                         : getsockname(fd, &address.any, &address.size);
    if (status < 0 || !rl_family_is_native(address.any.sa_family)) {
        Py_RETURN_NONE;
    }
    return rl_address_to_object(&address, cache);
}

/* Returns tuple[index], 0 if `tuple` is shorter, or -1 unless it is an int from 0 to `max_value`.
 */
static long
get_bounded_int(PyObject *tuple, Py_ssize_t index, long max_value)
{
    if (index >= PyTuple_GET_SIZE(tuple)) {
        return 0;
    }
    PyObject *item = PyTuple_GET_ITEM(tuple, index);
    int overflow;
    long number = PyLong_CheckExact(item) ? PyLong_AsLongAndOverflow(item, &overflow) : -1;
    return number >= 0 && number <= max_value ? number : -1;
}

bool
rl_address_from_object(PyObject *object, int family, rl_address_cache *cache)
{
    if (object == cache->object) {
        return true;
    }
    if (!rl_family_is_ip(family) || !PyTuple_CheckExact(object) || PyTuple_GET_SIZE(object) < 2 ||
        PyTuple_GET_SIZE(object) > (family == AF_INET ? 2 : 4)) {
        return false;
    }
    PyObject *host = PyTuple_GET_ITEM(object, 0);
    long port = get_bounded_int(object, 1, UINT16_MAX),
         flow_info = get_bounded_int(object, 2, 0xfffff),
         scope_id = get_bounded_int(object, 3, INT32_MAX);
    if (port < 0 || flow_info < 0 || scope_id < 0 || !PyUnicode_CheckExact(host) ||
        !PyUnicode_IS_ASCII(host) ||
        strlen(PyUnicode_DATA(host)) != (size_t)PyUnicode_GET_LENGTH(host)) {
        return false;
    }
    rl_address address = RL_EMPTY_ADDRESS;
    address.any.sa_family = (sa_family_t)family;
    void *numeric_host = &address.ipv4.sin_addr;
    if (family == AF_INET) {
        address.size = sizeof address.ipv4;
        address.ipv4.sin_port = htons((uint16_t)port);
    }
    else {
        address.size = sizeof address.ipv6;
        address.ipv6.sin6_port = htons((uint16_t)port);
        address.ipv6.sin6_flowinfo = htonl((uint32_t)flow_info);
        address.ipv6.sin6_scope_id = (uint32_t)scope_id;
        numeric_host = &address.ipv6.sin6_addr;
    }
    if (inet_pton(family, PyUnicode_DATA(host), numeric_host) != 1) {
        return false;
    }
    cache->address = address;
    Py_XSETREF(cache->object, Py_NewRef(object));
    return true;
}
