/* Preloaded, it makes paths with "bare-mount" in them slow, and refuses locks and links there. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define NEXT(name) ((int (*)())dlsym(RTLD_NEXT, name))

static int on_mount(const char *path) { return path && strstr(path, "bare-mount"); }

static int open_on_mount(int file) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && on_mount(path);
}

static int refuse(int reason) {
    errno = reason;
    return -1;
}

int flock(int file, int how) {
    return open_on_mount(file) ? refuse(ENOLCK) : NEXT("flock")(file, how);
}

int fcntl64(int file, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int is_lock = command == F_SETLK || command == F_SETLKW || command == F_GETLK;
    if (is_lock && open_on_mount(file)) return refuse(ENOLCK);
    return NEXT("fcntl64")(file, command, argument);
}

int fcntl(int file, int command, ...) __attribute__((alias("fcntl64")));

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if (on_mount(path)) usleep(30000);
    return NEXT("open64")(path, flags, mode);
}

int symlink(const char *from, const char *to) {
    return on_mount(to) ? refuse(EOPNOTSUPP) : NEXT("symlink")(from, to);
}

int link(const char *from, const char *to) {
    return on_mount(to) ? refuse(EOPNOTSUPP) : NEXT("link")(from, to);
}
