// The shard format, and its reader. docs/formats.md describes it byte by byte.
//
// Token files hold the proteins, in input order. Each split has an index of compact arrays that says where its
// proteins lie, how long they are and how they group into clusters: enough to plan a batch without reading a token.
#ifndef HOST_SHARDS_H
#define HOST_SHARDS_H

#include <sys/mman.h>

#include "json.h"

#define SHARDS_FORMAT "esm2.c shards"
#define SHARDS_MANIFEST "manifest.json"
#define SHARDS_STAGING ".partial"  // the folder, inside the set's own, in which its files are written
#define TOKENS_MAGIC "ESM2TOKS"
#define INDEX_MAGIC "ESM2INDX"
#define SPLIT_NAMES "train|valid|test"

enum {
    SHARDS_VERSION = 1,
    SHARDS_MAX_FILES = 100000,
    RECORD_MAX_TOKENS = 1000000,
    RECORD_MAX_ID = 4000,
    ADDRESS_OFFSET_BITS = 40  // a record's address is its file's number, above its offset in that file
};

static inline int64_t address_file(uint64_t address) { return (int64_t)(address >> ADDRESS_OFFSET_BITS); }
static inline int64_t address_offset(uint64_t address) { return (int64_t)(address % (1ULL << ADDRESS_OFFSET_BITS)); }

typedef enum { SPLIT_TRAIN, SPLIT_VALID, SPLIT_TEST, SPLITS } SplitName;

static inline const char* split_name(int split) {
    return split == SPLIT_TRAIN ? "train" : split == SPLIT_VALID ? "valid" : "test";
}

static inline Phrase tokens_file_name(int64_t number) { return phrase("tokens-%05" PRId64 ".bin", number); }
static inline Phrase index_file_name(int split) { return phrase("%s.index", split_name(split)); }
static inline Phrase fingerprint_text(uint64_t fingerprint) { return phrase("%016" PRIx64, fingerprint); }

// Starts every file of a set, so that one from another set, or under another name, is noticed.
typedef struct {
    char magic[8];
    uint32_t version;
    uint32_t number;  // of the token file, or the split
    uint64_t fingerprint;
} ShardHeader;

static inline ShardHeader shard_header(const char* magic, int64_t number, uint64_t fingerprint) {
    ShardHeader header = {"", SHARDS_VERSION, (uint32_t)number, fingerprint};
    memcpy(header.magic, magic, sizeof header.magic);
    return header;
}

// Followed by the tokens, a byte each, and then the id.
typedef struct {
    uint32_t crc;  // of all the rest
    uint32_t length, id_length;
} RecordHeader;

typedef struct {
    int64_t records, clusters;
    const uint64_t* addresses;       // (records)
    const uint32_t* lengths;         // (records)
    const uint32_t* cluster_starts;  // (clusters + 1) cluster c is records cluster_starts[c] up to the next start
    void* mapping;                   // of the index file, so that the processes of one machine share a copy
    size_t mapping_size;
} Split;

static inline int64_t index_size(int64_t records, int64_t clusters) {
    return (int64_t)sizeof(ShardHeader) + 12 * records + 4 * (clusters + 1);
}

typedef struct {
    uint64_t fingerprint;  // of the sequences, their order, clusters and splits
    File* files;
    int64_t num_files, token_bytes;
    Split splits[SPLITS];
} Shards;

#define SHARDS_REMEDY "copy the shards again, or remake them with prepro_uniref --overwrite"

static inline void shards_close(Shards* shards) {
    for (int64_t i = 0; i < shards->num_files; i++) file_close(&shards->files[i]);
    for (Split* s = shards->splits; s < shards->splits + SPLITS; s++) {
        if (s->mapping) (void)munmap(s->mapping, s->mapping_size);
    }
    free(shards->files);
    memset(shards, 0, sizeof *shards);
}

// A set that is whole leaves its staging folder file by file, the manifest last. True if that has begun and not ended.
static inline bool shards_are_moving(const char* folder) {
    struct stat status;
    Path staging = path_in(folder, SHARDS_STAGING);
    return !path_exists(path_in(folder, SHARDS_MANIFEST).s) && lstat(staging.s, &status) == 0 &&
           S_ISDIR(status.st_mode) && path_exists(path_in(staging.s, SHARDS_MANIFEST).s);
}

// Where one of a set's files is, even if its writer was killed during that move.
static inline Path shards_path(const char* folder, const char* name) {
    Path staged = path_printf("%s/" SHARDS_STAGING "/%s", folder, name);
    return shards_are_moving(folder) && path_exists(staged.s) ? staged : path_in(folder, name);
}

static inline bool shard_file_open(File* file, Path path, int64_t size, ShardHeader expected, Error* error) {
    ShardHeader header;
    if (!file_open(file, path, error)) return false;
    if (file->size != size) {
        return FAIL(error, "%s: %" PRId64 " bytes, where the manifest says %" PRId64, path.s, file->size, size);
    }
    if (!file_read(&header, file, 0, sizeof header, error)) return false;
    return memcmp(&header, &expected, sizeof header) == 0 ||
           FAIL(error, "%s: its header is damaged, or it does not belong with this manifest", path.s);
}

static inline bool split_map(Split* s, const File* file, int64_t crc, Error* error) {
    void* mapping = mmap(NULL, (size_t)file->size, PROT_READ, MAP_SHARED, file->fd, 0);
    if (mapping == MAP_FAILED) return FAIL(error, "%s: %s", file->path.s, strerror(errno));
    s->mapping = mapping;
    s->mapping_size = (size_t)file->size;
    s->addresses = (const uint64_t*)((const ShardHeader*)mapping + 1);
    s->lengths = (const uint32_t*)(s->addresses + s->records);
    s->cluster_starts = s->lengths + s->records;
    if (checksum(0, mapping, s->mapping_size) != crc) return FAIL(error, "%s: wrong checksum", file->path.s);
    bool sound = s->cluster_starts[0] == 0 && s->cluster_starts[s->clusters] == s->records;
    for (int64_t c = 0; c < s->clusters; c++) sound &= s->cluster_starts[c] < s->cluster_starts[c + 1];
    for (int64_t r = 0; r < s->records; r++) sound &= s->lengths[r] >= 1 && s->lengths[r] <= RECORD_MAX_TOKENS;
    return sound || FAIL(error, "%s: its lengths or clusters are impossible", file->path.s);
}

static inline bool split_open(Shards* shards, int split, const char* folder, const Json* manifest, Error* error) {
    const Json* entry = json_get(json_get(manifest, "splits"), split_name(split));
    Split* s = &shards->splits[split];
    s->records = json_integer(json_get(entry, "records"), -1);
    s->clusters = json_integer(json_get(entry, "clusters"), -1);
    if (s->clusters < 0 || s->clusters > s->records || s->records > UINT32_MAX) {
        return FAIL(error, "%s/" SHARDS_MANIFEST ": the counts of the %s split are damaged", folder, split_name(split));
    }
    File file;
    Path path = shards_path(folder, index_file_name(split).s);
    bool opened = shard_file_open(&file, path, index_size(s->records, s->clusters),
                                  shard_header(INDEX_MAGIC, split, shards->fingerprint), error) &&
                  split_map(s, &file, json_integer(json_get(entry, "index_crc32"), -1), error);
    file_close(&file);
    return opened;
}

static inline bool shards_open_files(Shards* shards, const char* folder, const Json* manifest, Error* error) {
    const Json* sizes = json_get(manifest, "token_file_bytes");
    int64_t count = 0;
    for (const Json* size = sizes ? sizes->first : NULL; size; size = size->next) count++;
    if (count < 1 || count > SHARDS_MAX_FILES) {
        return FAIL(error, "%s/" SHARDS_MANIFEST ": \"token_file_bytes\" is damaged", folder);
    }
    shards->fingerprint = strtoull(json_string(json_get(manifest, "fingerprint"), ""), NULL, 16);
    shards->files = NEW(File, count);
    for (const Json* size = sizes->first; size; size = size->next) {
        int64_t i = shards->num_files++;
        if (!shard_file_open(&shards->files[i], shards_path(folder, tokens_file_name(i).s), json_integer(size, -1),
                             shard_header(TOKENS_MAGIC, i, shards->fingerprint), error)) {
            return false;
        }
        shards->token_bytes += shards->files[i].size;
    }
    for (int split = 0; split < SPLITS; split++) {
        if (!split_open(shards, split, folder, manifest, error)) return false;
    }
    return true;
}

// Checks every file's size and header, and all of the indexes. Records are checked as they are read.
// End with shards_close, whatever this returns.
static inline bool shards_open(Shards* shards, const char* folder, Error* error) {
    memset(shards, 0, sizeof *shards);
    Path path = shards_path(folder, SHARDS_MANIFEST);
    if (!path_exists(path.s)) {
        return FAIL(error,
                    "%s: no shards here (no " SHARDS_MANIFEST "); make them with prepro_uniref --fasta FILE --out DIR",
                    folder);
    }
    Error cause = NO_ERROR;
    Json* manifest = json_read(path.s, &cause);
    FormatMatch match = json_check_format(manifest, SHARDS_FORMAT, SHARDS_VERSION, path.s, &cause);
    if (match == FORMAT_KNOWN) shards_open_files(shards, folder, manifest, &cause);
    json_free(manifest);
    return !cause.set ||
           FAIL(error, "%s%s", cause.message, match == FORMAT_NEWER || cause.may_pass ? "" : "; " SHARDS_REMEDY);
}

// A protein as it was read. Start with all zeros, use it for many reads, and free `buffer`.
typedef struct {
    const uint8_t* tokens;
    const char* id;  // not terminated
    int64_t length, id_length;
    uint8_t* buffer;
    int64_t capacity;
} Record;

// One read from the disk: it takes in enough for any id, which on a network costs less than asking twice.
// `vocabulary` is the number of tokens that exist. Threads may call this at once, each with its own Record.
static inline bool shards_read(Record* r, const Shards* shards, int split, int64_t record, int vocabulary,
                               Error* error) {
    uint64_t address = shards->splits[split].addresses[record];
    int64_t number = address_file(address), offset = address_offset(address);
    r->length = shards->splits[split].lengths[record];
    RecordHeader header;
    int64_t id_at = (int64_t)sizeof header + r->length;
    if (number >= shards->num_files || offset + id_at > shards->files[number].size) {
        return FAIL(error, "%s: record %" PRId64 " lies outside the token files; " SHARDS_REMEDY,
                    index_file_name(split).s, record);
    }
    const File* file = &shards->files[number];
    int64_t count = id_at + RECORD_MAX_ID < file->size - offset ? id_at + RECORD_MAX_ID : file->size - offset;
    RESERVE(uint8_t, r->buffer, r->capacity, id_at + RECORD_MAX_ID);
    if (!file_read(r->buffer, file, offset, count, error)) return false;

    memcpy(&header, r->buffer, sizeof header);
    r->tokens = r->buffer + sizeof header;
    r->id = (const char*)r->buffer + id_at;
    r->id_length = header.id_length;
    bool sound = header.length == r->length && id_at + r->id_length <= count &&
                 header.crc == checksum(0, r->buffer + 4, (size_t)(id_at + r->id_length - 4));
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): it does not see file_read fill the buffer
    for (int64_t i = 0; i < r->length && sound; i++) sound = r->tokens[i] < vocabulary;
    return sound || FAIL(error, "%s: the record at byte %" PRId64 " is damaged; " SHARDS_REMEDY, file->path.s, offset);
}

// Reads every record once.
static inline bool shards_verify(const Shards* shards, int vocabulary, Error* error) {
    Record record = {NULL, NULL, 0, 0, NULL, 0};
    for (int split = 0; split < SPLITS; split++) {
        for (int64_t i = 0; i < shards->splits[split].records && !error->set; i++) {
            shards_read(&record, shards, split, i, vocabulary, error);
        }
    }
    free(record.buffer);
    return !error->set;
}

#endif
