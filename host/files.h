// Files and folders, written so that a crash or a full disk never leaves half of one under its real name.
#ifndef HOST_FILES_H
#define HOST_FILES_H

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "text.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "shards and safetensors are little-endian, and are read as they lie"
#endif

// Also true of a link that leads nowhere.
static inline bool path_exists(const char* path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

static inline bool is_folder(const char* path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

static inline bool same_inode(struct stat a, struct stat b) { return a.st_dev == b.st_dev && a.st_ino == b.st_ino; }

static inline bool same_file(const char* a, const char* b) {
    struct stat x, y;
    return strcmp(a, b) == 0 || (stat(a, &x) == 0 && stat(b, &y) == 0 && same_inode(x, y));
}

// The one that a file lies in.
static inline Path folder_of(const char* path) {
    const char* slash = strrchr(path, '/');
    return slash ? path_printf("%.*s", slash == path ? 1 : (int)(slash - path), path) : path_printf(".");
}

static inline uint32_t checksum(uint32_t so_far, const void* bytes, size_t count) {
    return count ? (uint32_t)crc32_z(so_far, (const Bytef*)bytes, count) : so_far;
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

// A file that is absent is a fact about the data. Any other failure may pass, and says nothing about the file.
static inline bool read_failed(Error* error, const char* path, int reason) {
    if (!error->set) error->may_pass = reason != ENOENT;
    return FAIL(error, "%s: %s", path, strerror(reason));
}

// A file for reading at any offset, from any thread. It is closed while `fd` is -1.
typedef struct {
    Path path;
    int fd;
    int64_t size;
} File;

static inline void file_close(File* file) {
    if (file->fd >= 0) (void)close(file->fd);  // nothing was written, so nothing can be lost
    file->fd = -1;
}

static inline bool file_open(File* file, Path path, Error* error) {
    struct stat status;
    file->path = path;
    file->fd = open(path.s, O_RDONLY);
    bool opened = file->fd >= 0 && fstat(file->fd, &status) == 0;
    if (!opened || S_ISDIR(status.st_mode)) {
        read_failed(error, path.s, opened ? EISDIR : errno);
        file_close(file);
        return false;
    }
    file->size = status.st_size;
    return true;
}

static inline bool file_read(void* to, const File* file, int64_t offset, int64_t count, Error* error) {
    for (int64_t done = 0; done < count;) {
        ssize_t got = pread(file->fd, (char*)to + done, (size_t)(count - done), (off_t)(offset + done));
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return read_failed(error, file->path.s, errno);
        if (got == 0) return FAIL(error, "%s: cut short before byte %" PRId64, file->path.s, offset + count);
        done += got;
    }
    return true;
}

// Of the bytes from `first` up to `end`.
static inline bool file_checksum(uint32_t* crc, const File* file, int64_t first, int64_t end, Error* error) {
    enum { CHUNK = 1 << 20 };
    char* buffer = NEW(char, CHUNK);
    *crc = 0;
    for (int64_t at = first; at < end; at += CHUNK) {
        int64_t count = end - at < CHUNK ? end - at : (int64_t)CHUNK;
        if (!file_read(buffer, file, at, count, error)) break;
        *crc = checksum(*crc, buffer, (size_t)count);
    }
    free(buffer);
    return !error->set;
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing. The first failure stays in the Error, and later calls do nothing: so a writer checks once, at its end.

static inline bool write_failed(Error* error, const char* path) {
    bool full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
    return FAIL(error, "cannot write %s: %s; %s", path, strerror(errno),
                full ? "make room, and run the same command again" : "choose a folder that you can write to");
}

typedef struct {
    Path path;
    FILE* stream;
    int64_t size;
    uint32_t crc;
    Error* error;
} Output;

static inline void output_open(Output* out, Path path, Error* error) {
    out->path = path;
    out->size = out->crc = 0;
    out->error = error;
    out->stream = error->set ? NULL : fopen(path.s, "wb");
    if (!out->stream) write_failed(error, path.s);
}

static inline void output_write(Output* out, const void* bytes, size_t count) {
    if (out->error->set || count == 0) return;
    if (fwrite(bytes, 1, count, out->stream) != count) write_failed(out->error, out->path.s);
    out->size += (int64_t)count;
    out->crc = checksum(out->crc, bytes, count);
}

// Some file systems cannot sync, or not a folder. They say EINVAL, and there is nothing more to do for them.
static inline bool synced(int fd) { return fsync(fd) == 0 || errno == EINVAL; }

// Returns when the bytes are on the disk.
static inline void output_close(Output* out) {
    if (!out->stream) return;
    if (fflush(out->stream) != 0 || !synced(fileno(out->stream))) write_failed(out->error, out->path.s);
    if (fclose(out->stream) != 0) write_failed(out->error, out->path.s);
    out->stream = NULL;
}

static inline void write_file(Path path, const char* text, Error* error) {
    Output out;
    output_open(&out, path, error);
    output_write(&out, text, strlen(text));
    output_close(&out);
}

static inline void copy_file(Path from, Path to, Error* error) {
    File file;
    Output out;
    char buffer[1 << 16];
    if (error->set || !file_open(&file, from, error)) return;
    output_open(&out, to, error);
    for (int64_t at = 0, count; at < file.size && !error->set; at += count) {
        count = file.size - at < (int64_t)sizeof buffer ? file.size - at : (int64_t)sizeof buffer;
        if (file_read(buffer, &file, at, count, error)) output_write(&out, buffer, (size_t)count);
    }
    output_close(&out);
    file_close(&file);
}

// A file's name is part of its folder, which has to reach the disk too.
static inline void sync_folder(const char* folder, Error* error) {
    if (error->set) return;
    int fd = open(folder, O_RDONLY);
    if (fd < 0 || !synced(fd)) write_failed(error, folder);
    if (fd >= 0) (void)close(fd);
}

static inline void move(Path from, Path to, Error* error) {
    if (!error->set && rename(from.s, to.s) != 0) write_failed(error, to.s);
}

// A reader finds the old text or the new, never a mixture.
static inline void replace_file(Path path, const char* text, Error* error) {
    Path partial = path_printf("%s.partial", path.s);
    write_file(partial, text, error);
    move(partial, path, error);
    if (error->set) (void)unlink(partial.s);
}

// Like mkdir -p.
static inline void make_folder(Path path, Error* error) {
    for (size_t i = 1, length = strlen(path.s); i <= length && !error->set; i++) {
        if (i < length && path.s[i] != '/') continue;
        path.s[i] = '\0';
        if (mkdir(path.s, 0777) != 0) {
            int reason = errno == EEXIST ? ENOTDIR : errno;
            if (!is_folder(path.s)) errno = reason, write_failed(error, path.s);
        }
        if (i < length) path.s[i] = '/';
    }
}

// Removes a folder of files that we were still writing. What cannot be removed does no harm. If it is only a link,
// what it leads to is somebody else's.
static inline void discard_folder(const char* folder) {
    struct stat status;
    if (lstat(folder, &status) == 0 && S_ISLNK(status.st_mode)) {
        (void)unlink(folder);
        return;
    }
    DIR* listing = opendir(folder);
    if (!listing) return;
    for (struct dirent* entry; (entry = readdir(listing)) != NULL;) (void)unlink(path_in(folder, entry->d_name).s);
    (void)closedir(listing);
    (void)rmdir(folder);
}

// Keeps other programs of ours out of a folder until this one ends, however it ends. On a network file system
// it may hold for this machine only, or do nothing. Returns the descriptor that holds the lock, or -1.
static inline int lock_folder(const char* folder, Error* error) {
    int fd = error->set ? -1 : open(folder, O_RDONLY);
    if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        error_set(error, "%s: another job is writing here; wait for it, or choose another folder", folder);
    }
    return fd;
}

#endif
