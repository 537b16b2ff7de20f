// Shards. A set that opens is safe to draw samples from, and a record that is read is the one on the disk.
//
// An input is the files of a set, with SEPARATOR between them. Almost any change spoils a size or a checksum, so a
// set that is refused is tried again with those put right.
#include "../../host/loader.h"
#include "fuzz.h"

#define SEPARATOR "~~~~"
#define FOLDER "set"

enum { TOKEN_FILES = 2, MANIFEST = 0, FIRST_TOKENS = 1, FIRST_INDEX = 1 + TOKEN_FILES, FILES = FIRST_INDEX + SPLITS };

static Path path_of(int file) {
    if (file == MANIFEST) return path_in(FOLDER, SHARDS_MANIFEST);
    return path_in(
        FOLDER, (file < FIRST_INDEX ? tokens_file_name(file - FIRST_TOKENS) : index_file_name(file - FIRST_INDEX)).s);
}

static void unpack(Text* files, const uint8_t* data, size_t size) {
    for (size_t file = 0, at = 0, gap = strlen(SEPARATOR); file < FILES; file++) {
        size_t end = at;
        while (end < size && (size - end < gap || data[end] != '~' || memcmp(data + end, SEPARATOR, gap) != 0)) end++;
        text_append(&files[file], data + at, end - at);
        at = end < size ? end + gap : size;
    }
}

// Where a record's header lies in `files`, or NULL if outside them. `room` is what is left of its file.
static char* locate(const Text* files, uint64_t address, size_t* room) {
    uint64_t number = address >> ADDRESS_OFFSET_BITS, offset = address - (number << ADDRESS_OFFSET_BITS);
    if (number >= TOKEN_FILES || offset + sizeof(RecordHeader) > files[FIRST_TOKENS + number].length) return NULL;
    *room = files[FIRST_TOKENS + number].length - offset;
    return files[FIRST_TOKENS + number].data + offset;
}

static void repair_record(Text* files, const char* stored_address) {
    uint64_t address;
    size_t room;
    RecordHeader header;
    memcpy(&address, stored_address, sizeof address);
    char* record = locate(files, address, &room);
    if (!record) return;
    memcpy(&header, record, sizeof header);
    size_t size = sizeof header + header.length + header.id_length;
    header.crc = checksum(0, record + 4, (size < room ? size : room) - 4);
    memcpy(record, &header.crc, sizeof header.crc);
}

// Writes a manifest that suits the other files, and keeps only the numbers of clusters from the old one.
static void repair(Text* files) {
    Error ignored = NO_ERROR;
    Text* manifest = &files[MANIFEST];
    Json* old = json_parse(manifest->data, manifest->length, "", &ignored);
    manifest->length = 0;
    text_printf(manifest, "{\"format\":\"" SHARDS_FORMAT "\",\"version\":1,\"fingerprint\":\"1\",");
    text_printf(manifest, "\"token_file_bytes\":[%zu,%zu],\"splits\":{", files[1].length, files[2].length);
    for (int split = 0; split < SPLITS; split++) {
        Text* index = &files[FIRST_INDEX + split];
        const Json* entry = json_get(json_get(old, "splits"), split_name(split));
        int64_t clusters = json_integer(json_get(entry, "clusters"), 0) & 255;
        int64_t records = ((int64_t)index->length - index_size(0, clusters)) / 12;
        if (records > 0) index->length = (size_t)index_size(records, clusters);
        for (int64_t r = 0; r < records; r++) repair_record(files, index->data + sizeof(ShardHeader) + 8 * r);
        text_printf(manifest, "\"%s\":{\"records\":%" PRId64 ",\"clusters\":%" PRId64 ",\"index_crc32\":%u}%s",
                    split_name(split), records, clusters, checksum(0, index->data, index->length),
                    split + 1 < SPLITS ? "," : "}}");
    }
    json_free(old);
}

static bool check_record(const Shards* shards, const Text* files, int split, int64_t number) {
    Error error = NO_ERROR;
    Record r = {NULL, NULL, 0, 0, NEW(uint8_t, 1), 1};  // a buffer that has to grow
    bool read = shards_read(&r, shards, split, number, VOCAB, &error);
    REQUIRE(read != error.set && (read || strstr(error.message, SHARDS_REMEDY)));
    if (read) {
        size_t room = 0, size = sizeof(RecordHeader) + (size_t)(r.length + r.id_length);
        const char* stored = locate(files, shards->splits[split].addresses[number], &room);
        REQUIRE(stored && size <= room && r.length == shards->splits[split].lengths[number]);
        RecordHeader header;
        memcpy(&header, stored, sizeof header);
        REQUIRE(header.length == r.length && header.crc == checksum(0, stored + 4, size - 4));
        REQUIRE(memcmp(r.tokens, stored + sizeof header, (size_t)r.length) == 0);
        REQUIRE(memcmp(r.id, stored + sizeof header + r.length, (size_t)r.id_length) == 0);
        for (int64_t i = 0; i < r.length; i++) REQUIRE(r.tokens[i] < VOCAB);
    }
    free(r.buffer);
    return read;
}

// The index is mapped, so ASan would not see a draw beyond its end.
static void check_epoch(const Split* s) {
    int* draws = NEW(int, s->records);
    for (int64_t number = 0; number < s->clusters; number++) {
        int64_t record = record_of_sample(s, 1, number);
        REQUIRE(record >= 0 && record < s->records && draws[record]++ == 0);
        REQUIRE(s->lengths[record] >= 1 && s->lengths[record] <= RECORD_MAX_TOKENS);
    }
    free(draws);
}

// True if the set opens and all of its records can be read.
static bool check_set(const Text* files) {
    for (int file = 0; file < FILES; file++) put_file(path_of(file).s, files[file].data, files[file].length);
    Error error = NO_ERROR;
    Shards shards;
    bool sound = shards_open(&shards, FOLDER, &error);
    if (sound) {
        for (int split = 0; split < SPLITS; split++) {
            const Split* s = &shards.splits[split];
            REQUIRE(index_size(s->records, s->clusters) == (int64_t)files[FIRST_INDEX + split].length);
            check_epoch(s);
            for (int64_t r = 0; r < s->records; r++) sound &= check_record(&shards, files, split, r);
        }
        REQUIRE(shards_verify(&shards, VOCAB, &error) == sound);
    } else {
        require_clear(&error, FOLDER "/");
    }
    shards_close(&shards);
    return sound;
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    Text files[FILES];
    memset(files, 0, sizeof files);
    (void)mkdir(FOLDER, 0777);
    unpack(files, data, size);
    if (!check_set(files)) {
        repair(files);
        check_set(files);
    }
    for (int file = 0; file < FILES; file++) free(files[file].data);
    return 0;
}
