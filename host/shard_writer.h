// Writes a set of shards. Proteins stream to disk as they come; splits and clusters are settled at the end.
//
// All files grow in a hidden folder, and move out when the set is whole. However a run ends, a reader finds all of the
// earlier set or all of the new one. Removing the earlier manifest is the one step that changes which.
#ifndef HOST_SHARD_WRITER_H
#define HOST_SHARD_WRITER_H

#include <pthread.h>

#include "shards.h"

// A record's line in the index. Until shard_writer_finish, the caller may change, drop or reorder entries.
typedef struct {
    uint64_t address;  // 0 if it is not on the disk
    uint64_t hash;     // of its tokens
    uint32_t cluster;  // for the caller
    uint32_t length : 20, split : 2;
    uint32_t starts_cluster : 1;  // false for a further member of the cluster before it in its split
    uint32_t given : 1;           // for the caller: the user chose its split
    uint32_t dropped : 8;         // unless 0, the caller's reason why shard_writer_sweep should take it out
} IndexEntry;

enum { TOKENS_BUFFER = 1 << 18, TOKENS_WRITE_BEHIND = 1 << 23 };

typedef struct {
    Path folder, staging;
    size_t existing;  // how much of the folder's path was there before
    int lock;
    int64_t file_limit;  // a token file that has reached this size is closed
    Output tokens;
    char* buffer;         // (TOKENS_BUFFER) of its stream
    int64_t* file_sizes;  // (num_files)
    int64_t num_files, files_capacity;
    Text record;  // on its way to the file
    IndexEntry* entries;
    int64_t num_entries, capacity;
    Error* error;
} ShardWriter;

static inline Path shard_writer_path(const ShardWriter* w, int64_t number) {
    return path_in(w->staging.s, tokens_file_name(number).s);
}

static inline void shard_writer_start_file(ShardWriter* w, Path path) {
    ShardHeader blank = {"", 0, 0, 0};  // the fingerprint is not known yet
    output_open(&w->tokens, path, w->error);
    if (w->tokens.stream) (void)setvbuf(w->tokens.stream, w->buffer, _IOFBF, TOKENS_BUFFER);
    output_write(&w->tokens, &blank, sizeof blank);
}

// It is synced later, with its header.
static inline void shard_writer_end_file(ShardWriter* w, int64_t number) {
    if (!w->tokens.stream) return;
    if (fclose(w->tokens.stream) != 0) write_failed(w->error, w->tokens.path.s);
    w->tokens.stream = NULL;
    RESERVE(int64_t, w->file_sizes, w->files_capacity, number + 1);
    w->file_sizes[number] = w->tokens.size;
}

// False if there is no such file, neither waiting nor moved already.
static inline bool shard_writer_move_file(ShardWriter* w, const char* name) {
    Path from = path_in(w->staging.s, name), to = path_in(w->folder.s, name);
    if (!w->error->set && rename(from.s, to.s) != 0 && errno != ENOENT) write_failed(w->error, to.s);
    return !w->error->set && path_exists(to.s);
}

// Moves a whole set out of the staging folder, or what a killed run has left of one.
static inline void shard_writer_move_out(ShardWriter* w) {
    for (int64_t number = 0; shard_writer_move_file(w, tokens_file_name(number).s);) number++;
    for (int split = 0; split < SPLITS; split++) shard_writer_move_file(w, index_file_name(split).s);
    sync_folder(w->folder.s, w->error);
    move(path_in(w->staging.s, SHARDS_MANIFEST), path_in(w->folder.s, SHARDS_MANIFEST), w->error);
    sync_folder(w->folder.s, w->error);
}

static inline void go_up(Path* path) { *(strrchr(path->s, '/') ? strrchr(path->s, '/') : path->s) = '\0'; }

// End with shard_writer_close, whatever happens. Failures go to `error`, now and in later calls.
static inline void shard_writer_open(ShardWriter* w, Path folder, Error* error) {
    memset(w, 0, sizeof *w);
    w->folder = folder;
    w->file_limit = 1LL << 30;
    w->error = error;
    w->buffer = NEW(char, TOKENS_BUFFER);
    Path there = folder;
    while (there.s[0] && !path_exists(there.s)) go_up(&there);
    w->existing = strlen(there.s);
    make_folder(folder, error);
    w->lock = lock_folder(folder.s, error);
    if (error->set) return;
    w->staging = path_in(folder.s, SHARDS_STAGING);
    if (shards_are_moving(folder.s)) shard_writer_move_out(w);
    if (error->set) return;
    discard_folder(w->staging.s);
    make_folder(w->staging, error);
    shard_writer_start_file(w, shard_writer_path(w, w->num_files++));
}

// Returns the record's address. It has a checksum of its own, so this does without output_write's.
static inline uint64_t shard_writer_put(ShardWriter* w, int64_t number, const void* record, size_t size) {
    Output* out = &w->tokens;
    int64_t offset = out->size;
    if (w->error->set) return 0;
    if (fwrite(record, 1, size, out->stream) != size) write_failed(w->error, out->path.s);
    out->size += (int64_t)size;
    // This advice starts the disk on what is there, which would otherwise wait for the sync at the end.
    if (out->size / TOKENS_WRITE_BEHIND > offset / TOKENS_WRITE_BEHIND) {
        int64_t from = (offset / TOKENS_WRITE_BEHIND) * TOKENS_WRITE_BEHIND;
        (void)posix_fadvise(fileno(out->stream), from, TOKENS_WRITE_BEHIND - TOKENS_BUFFER, POSIX_FADV_DONTNEED);
    }
    return (uint64_t)number << ADDRESS_OFFSET_BITS | (uint64_t)offset;
}

static inline uint64_t shard_writer_store(ShardWriter* w, const uint8_t* tokens, int64_t length, const char* id) {
    if (w->tokens.size >= w->file_limit) {
        shard_writer_end_file(w, w->num_files - 1);
        shard_writer_start_file(w, shard_writer_path(w, w->num_files++));
    }
    RecordHeader header = {0, (uint32_t)length, (uint32_t)strlen(id)};
    Text* record = &w->record;
    record->length = 0;
    text_append(record, &header, sizeof header);
    text_append(record, tokens, header.length);
    text_append(record, id, header.id_length);
    header.crc = checksum(0, record->data + 4, record->length - 4);
    memcpy(record->data, &header, sizeof header);
    return shard_writer_put(w, w->num_files - 1, record->data, record->length);
}

// Adds a protein to the training split, as a cluster of its own. Without `tokens` it is only an entry, which the caller
// must drop. The entry stays where it is until the next call. NULL after a failure.
static inline IndexEntry* shard_writer_add(ShardWriter* w, const uint8_t* tokens, int64_t length, const char* id,
                                           uint64_t hash) {
    if (w->num_entries == UINT32_MAX) error_set(w->error, "%s: a set holds 2^32 - 1 proteins; give fewer", w->folder.s);
    if (w->error->set) return NULL;
    uint64_t address = tokens ? shard_writer_store(w, tokens, length, id) : 0;
    IndexEntry entry = {address, hash, 0, (uint32_t)length, SPLIT_TRAIN, true, false, 0};
    RESERVE(IndexEntry, w->entries, w->capacity, w->num_entries + 1);
    w->entries[w->num_entries] = entry;
    return &w->entries[w->num_entries++];
}

// ---------------------------------------------------------------------------------------------------------------------
// Taking records out again

// Copies the records of these entries, which lie in one file in this order, to a file that takes its place.
static inline void shard_writer_rewrite(ShardWriter* w, int64_t number, IndexEntry* first, const IndexEntry* end) {
    enum { LARGEST = sizeof(RecordHeader) + RECORD_MAX_TOKENS + RECORD_MAX_ID, WINDOW = 4 * LARGEST };
    File old;
    if (w->error->set || !file_open(&old, shard_writer_path(w, number), w->error)) return;
    if (unlink(old.path.s) != 0) write_failed(w->error, old.path.s);
    shard_writer_start_file(w, old.path);
    char* window = NEW(char, WINDOW);
    int64_t from = 0, to = 0;  // the part of the old file that it holds
    for (IndexEntry* e = first; e < end; e++) {
        int64_t offset = address_offset(e->address);
        if (offset + LARGEST > to && to < old.size) {
            from = offset, to = offset + WINDOW < old.size ? offset + WINDOW : old.size;
            if (!file_read(window, &old, from, to - from, w->error)) break;
        }
        const char* record = window + (offset - from);
        RecordHeader header;
        memcpy(&header, record, sizeof header);
        if (header.length != e->length || header.id_length > RECORD_MAX_ID) {
            error_set(w->error, "%s: it does not read back as it was written; check the disk", old.path.s);
            break;
        }
        e->address = shard_writer_put(w, number, record, sizeof header + e->length + header.id_length);
    }
    free(window);
    file_close(&old);
    shard_writer_end_file(w, number);
}

// Removes the dropped entries; they must all be in the order they came. Their records go too, a file at a time, unless
// that would mean copying a large file to save less than 3% of it.
static inline void shard_writer_sweep(ShardWriter* w) {
    shard_writer_end_file(w, w->num_files - 1);
    int64_t kept = 0, at = 0;
    for (int64_t number = 0; number < w->num_files && !w->error->set; number++) {
        int64_t first = kept, waste = 0;
        for (; at < w->num_entries && address_file(w->entries[at].address) <= number; at++) {
            const IndexEntry* e = &w->entries[at];
            if (e->dropped && e->address) waste += (int64_t)sizeof(RecordHeader) + e->length;
            if (!e->dropped) w->entries[kept++] = *e;
        }
        int64_t size = w->file_sizes[number];
        bool worth_it = waste > (size < 64 << 20 ? 0 : size / 33);
        if (worth_it) shard_writer_rewrite(w, number, w->entries + first, w->entries + kept);
    }
    w->num_entries = kept;
}

// ---------------------------------------------------------------------------------------------------------------------
// Finishing

// Covers all that decides what a run trains on, and so neither ids nor addresses.
static inline uint64_t shard_writer_fingerprint(const ShardWriter* w) {
    uint64_t sum = 0;
    for (const IndexEntry* e = w->entries; e < w->entries + w->num_entries; e++) {
        sum = (sum + e->hash + 2ULL * e->split + e->starts_cluster) * 0xff51afd7ed558ccdULL;
        sum ^= sum >> 32;
    }
    return sum;
}

static inline void shard_writer_stamp(ShardWriter* w, int64_t number, uint64_t fingerprint) {
    if (w->error->set) return;
    Path path = shard_writer_path(w, number);
    ShardHeader header = shard_header(TOKENS_MAGIC, number, fingerprint);
    int fd = open(path.s, O_WRONLY);
    if (fd < 0 || write(fd, &header, sizeof header) != sizeof header || !synced(fd)) write_failed(w->error, path.s);
    if (fd >= 0 && close(fd) != 0) write_failed(w->error, path.s);
}

// Writes a split's index, and appends its entry to the manifest.
static inline void shard_writer_index(ShardWriter* w, int split, uint64_t fingerprint, Text* manifest) {
    Output out;
    output_open(&out, path_in(w->staging.s, index_file_name(split).s), w->error);
    ShardHeader header = shard_header(INDEX_MAGIC, split, fingerprint);
    output_write(&out, &header, sizeof header);
    Text pending = {NULL, 0, 0};
    uint32_t records = 0, clusters = 0;
    int64_t residues = 0;
    for (int array = 0; array < 3; array++) {  // addresses, lengths, cluster starts
        for (const IndexEntry* e = w->entries; e < w->entries + w->num_entries; e++) {
            uint32_t length = e->length;
            if ((int)e->split != split) continue;
            if (array == 0) text_append(&pending, &e->address, sizeof e->address);
            if (array == 1) text_append(&pending, &length, sizeof length), residues += length;
            if (array == 2 && e->starts_cluster) text_append(&pending, &records, sizeof records), clusters++;
            records += array == 2;
            if (pending.length >= TOKENS_BUFFER) output_write(&out, pending.data, pending.length), pending.length = 0;
        }
    }
    text_append(&pending, &records, sizeof records);
    output_write(&out, pending.data, pending.length);
    free(pending.data);
    output_close(&out);
    text_printf(manifest,
                "    \"%s\": {\"records\": %" PRIu32 ", \"clusters\": %" PRIu32 ", \"residues\": %" PRId64
                ", \"index_crc32\": %" PRIu32 "}%s\n",
                split_name(split), records, clusters, residues, out.crc, split + 1 < SPLITS ? "," : "");
}

// The earlier set is given up only when all of the new one is on the disk.
static inline void shard_writer_publish(ShardWriter* w, const char* manifest) {
    sync_folder(w->staging.s, w->error);
    replace_file(path_in(w->staging.s, SHARDS_MANIFEST), manifest, w->error);
    sync_folder(w->staging.s, w->error);
    if (w->error->set) return;
    Path earlier = path_in(w->folder.s, SHARDS_MANIFEST);
    if (unlink(earlier.s) != 0 && errno != ENOENT) write_failed(w->error, earlier.s);
    int64_t surplus = w->num_files;  // of a larger set
    while (!w->error->set && unlink(path_in(w->folder.s, tokens_file_name(surplus).s).s) == 0) surplus++;
    sync_folder(w->folder.s, w->error);
    shard_writer_move_out(w);
}

static pthread_mutex_t publishing = PTHREAD_MUTEX_INITIALIZER;  // held while one set replaces another

// `summary` is a JSON object that the manifest keeps for people to read.
static inline void shard_writer_finish(ShardWriter* w, const char* summary) {
    shard_writer_end_file(w, w->num_files - 1);
    if (w->error->set) return;
    uint64_t fingerprint = shard_writer_fingerprint(w);
    for (int64_t i = 0; i < w->num_files; i++) shard_writer_stamp(w, i, fingerprint);

    Text manifest = {NULL, 0, 0};
    text_printf(&manifest, "{\n  \"format\": \"" SHARDS_FORMAT "\",\n  \"version\": %d,\n  \"fingerprint\": \"%s\",\n",
                SHARDS_VERSION, fingerprint_text(fingerprint).s);
    text_printf(&manifest, "  \"token_file_bytes\": [");
    for (int64_t i = 0; i < w->num_files; i++) text_printf(&manifest, "%s%" PRId64, i ? ", " : "", w->file_sizes[i]);
    text_printf(&manifest, "],\n  \"splits\": {\n");
    for (int split = 0; split < SPLITS; split++) shard_writer_index(w, split, fingerprint, &manifest);
    text_printf(&manifest, "  },\n  \"summary\": %s\n}\n", summary);
    if (pthread_mutex_lock(&publishing) != 0) abort();
    shard_writer_publish(w, manifest.data);
    if (pthread_mutex_unlock(&publishing) != 0) abort();
    free(manifest.data);
}

static inline void shard_writer_discard(const ShardWriter* w) {
    if (!w->staging.s[0] || shards_are_moving(w->folder.s)) return;
    discard_folder(w->staging.s);
    // The folders that we made, if they are still empty.
    for (Path made = w->folder; strlen(made.s) > w->existing && rmdir(made.s) == 0;) go_up(&made);
}

static inline void shard_writer_close(ShardWriter* w) {
    if (w->tokens.stream) (void)fclose(w->tokens.stream);
    shard_writer_discard(w);
    if (w->lock >= 0) (void)close(w->lock);
    free(w->entries), free(w->file_sizes), free(w->record.data), free(w->buffer);
}

// ---------------------------------------------------------------------------------------------------------------------
// Ctrl-C, and a queue's TERM

static struct {
    ShardWriter writer;  // only its paths
    sigset_t signals;
} interruption;

static inline void* shard_writer_await_signal(void* unused) {
    (void)unused;
    int number;
    if (sigwait(&interruption.signals, &number) != 0 || pthread_mutex_lock(&publishing) != 0) abort();
    shard_writer_discard(&interruption.writer);
    (void)pthread_sigmask(SIG_UNBLOCK, &interruption.signals, NULL);
    (void)raise(number);
    _exit(128 + number);  // a container's first process survives that
}

// From now on such a signal still ends the program, but removes the unfinished files first, and never comes between
// an old set and the new. Call it before any other thread starts.
static inline void shard_writer_clean_up_on_signals(const ShardWriter* w) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    interruption.writer.folder = w->folder, interruption.writer.staging = w->staging;
    interruption.writer.existing = w->existing;
    sigemptyset(&interruption.signals);
    for (int i = 0; i < 3; i++) {
        struct sigaction action;  // nohup has set one to be ignored
        bool fatal = sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN;
        if (fatal) sigaddset(&interruption.signals, numbers[i]);
    }
    pthread_t thread;
    (void)pthread_sigmask(SIG_BLOCK, &interruption.signals, NULL);
    if (pthread_create(&thread, NULL, shard_writer_await_signal, NULL) == 0 && pthread_detach(thread) == 0) return;
    (void)pthread_sigmask(SIG_UNBLOCK, &interruption.signals, NULL);
}

#endif
