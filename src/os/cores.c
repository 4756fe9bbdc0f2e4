/* Counts the usable CPU cores.
 *
 * On Linux the count never comes from libuv, even in the POSIX build, because libuv's result
 * depends on its version: before 1.49 it reads no cgroup quota, and 1.49 and 1.50 multiply the
 * quota by the cgroup's weight. */
#include "os/threads.h"

#ifdef __linux__
#include <sched.h>
#include <unistd.h>

#define MAX_CORE_COUNT 8192 /* the kernel's largest CONFIG_NR_CPUS */

/* Returns the number of cores in the affinity mask, or of online cores if that call is refused. */
static int
count_affinity_cores(void)
{
    cpu_set_t mask[MAX_CORE_COUNT / (8 * sizeof(cpu_set_t))] = {0};
    long count = sched_getaffinity(0, sizeof mask, mask) == 0 ? CPU_COUNT_S(sizeof mask, mask)
                                                              : sysconf(_SC_NPROCESSORS_ONLN);
    return (int)Py_MAX(count, 1);
}

/* Returns field `index` (0 or 1) of the file `directory`/`name` as an integer. Returns 0 if the
 * file is missing or the field is not a number, such as "max". */
static long long
read_integer_field(const char *directory, const char *name, int index)
{
    char path[PATH_MAX], line[64] = "", *rest = line;
    int length = snprintf(path, sizeof path, "%s/%s", directory, name);
    if (length <= 0 || (size_t)length >= sizeof path) {
        return 0;
    }
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return 0;
    }
    long long first = fgets(line, sizeof line, file) == NULL ? 0 : strtoll(line, &rest, 10);
    (void)fclose(file);
    return index == 0 ? first : strtoll(rest, NULL, 10);
}

/* Returns `cores` limited by the CPU quotas of `group` and its ancestors, in whole cores. In a
 * container the path `group` may not exist, because that cgroup is mounted as the root. */
static int
apply_quotas(int cores, const char *root, const char *group, bool is_cgroup_v2)
{
    char directory[PATH_MAX];
    const char *mount = is_cgroup_v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    int length = snprintf(directory, sizeof directory, "%s%s%s", root, mount, group);
    if (length < 0 || (size_t)length >= sizeof directory) {
        return cores;
    }
    char *group_path = directory + length - strlen(group);
    for (char *end = directory + length; end != NULL; end = strrchr(group_path, '/')) {
        *end = '\0';
        long long quota =
            read_integer_field(directory, is_cgroup_v2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
        if (quota <= 0) {
            continue;
        }
        long long period = is_cgroup_v2 ? read_integer_field(directory, "cpu.max", 1)
                                        : read_integer_field(directory, "cpu.cfs_period_us", 0);
        if (period > 0 && quota / period < cores) {
            cores = (int)Py_MAX(quota / period, 1);
        }
    }
    return cores;
}

static bool
find_cpu_controller(char *controllers)
{
    while (controllers != NULL) {
        const char *name = strsep(&controllers, ",");
        if (strcmp(name, "cpu") == 0) {
            return true;
        }
    }
    return false;
}

static int
apply_cgroup_limits(int cores, const char *root)
{
    char line[PATH_MAX];
    (void)snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(line, "re");
    if (groups == NULL) {
        return cores;
    }
    while (fgets(line, sizeof line, groups) != NULL) { /* the format is id:controllers:group */
        char *group = line;
        line[strcspn(line, "\n")] = '\0';
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (group == NULL) {
            continue;
        }
        bool is_cgroup_v2 = controllers[0] == '\0';
        if (is_cgroup_v2 || find_cpu_controller(controllers)) {
            cores = apply_quotas(cores, root, group, is_cgroup_v2);
        }
    }
    (void)fclose(groups);
    return cores;
}

int
rl_cores_count_usable(const char *root)
{
    return apply_cgroup_limits(count_affinity_cores(), root);
}
#else
int
rl_cores_count_usable(const char *Py_UNUSED(root))
{
    return (int)uv_available_parallelism();
}
#endif
