// The parsers on good input, and on thousands of seeded mutations of it. It is built with sanitizers, and writes into
// the current folder.
#include "../../host/fasta.h"
#include "../../host/flags.h"
#include "../../host/safetensors.h"
#include "fixtures.h"

enum { MUTATIONS = 3000 };

static const char JSON[] =
    "{\"a\": [1, -2.5e3, true, null, {}], \"s\": \"x\\n\\\"\\u00e9\\ud83e\\uddec\",\n \"n\": 9007199254740993}";

static Json* parse(const char* text, size_t length, Error* error) {
    error->set = false;
    return json_parse((const char*)memcpy(ARRAY(char, length), text, length), length, "test", error);
}

// Changes a few bytes, often to ones that occur elsewhere, and may cut the end off. Returns the new length.
static size_t mutate(char* bytes, const char* original, size_t length, uint64_t key) {
    memcpy(bytes, original, length);
    for (uint64_t i = 0; i <= random_bits(key, 0) % 3; i++) {
        uint64_t r = random_bits(key, i + 2);
        bytes[r % length] = (char)(r >> 20 & 1 ? (uint64_t)original[(r >> 24) % length] : r >> 24);
    }
    return key % 4 == 0 ? random_bits(key, 1) % length : length;
}

static void put(const char* path, const char* bytes, size_t length) {
    FILE* file = fopen(path, "wb");
    CHECK(file && fwrite(bytes, 1, length, file) == length && fclose(file) == 0);
}

TEST(json_reads_every_kind_of_value) {
    Error error;
    Json* root = parse(JSON, strlen(JSON), &error);
    CHECK(root && json_number(json_get(root, "a")->first->next, 0) == -2500);
    CHECK(strcmp(json_string(json_get(root, "s"), ""), "x\n\"\xc3\xa9\xf0\x9f\xa7\xac") == 0);
    CHECK(json_integer(json_get(root, "n"), 0) == 9007199254740993 && json_get(root, "n")->line == 2);
    CHECK(json_integer(json_get(json_get(root, "missing"), "deeper"), -7) == -7);

    Text text = {NULL, 0, 0};
    text_printf(&text, "{\"s\": ");
    json_quote(&text, json_get(root, "s")->text);
    text_printf(&text, "}");
    Json* again = parse(text.data, text.length, &error);
    CHECK(again && strcmp(json_get(again, "s")->text, json_get(root, "s")->text) == 0);
    json_free(root), json_free(again), free(text.data);
}

TEST(json_refuses_what_is_not_json) {
    static const char* const bad[] = {"",
                                      "[]",
                                      "{\"a\":1,}",
                                      "{a:1}",
                                      "{\"a\":01}",
                                      "{\"a\":1.}",
                                      "{\"a\":NaN}",
                                      "{\"a\":\"\\x\"}",
                                      "{\"a\":\"\\ud83e\\u\"}",
                                      "{\"a\":\"\n\"}",
                                      "{} {}",
                                      "{\"a\":[1 2]}"};
    Error error;
    for (int i = 0; i < COUNT(bad); i++)
        CHECK(!parse(bad[i], strlen(bad[i]), &error) && strstr(error.message, "test:1:"));
    for (size_t length = 0; length < strlen(JSON); length++) CHECK(!parse(JSON, length, &error));
    char* deep = (char*)memset(ARRAY(char, 1000000), '[', 1000000);
    deep[0] = '{', deep[1] = deep[2] = '"', deep[3] = ':';
    CHECK(!parse(deep, 1000000, &error) && strstr(error.message, "64 levels"));
}

TEST(json_reads_oddities_as_python_does) {
    static const char text[] = "{\"a\": 1, \"half\": \"\\ud83e\\u0041\", \"a\": 2}";
    Error error;
    Json* root = parse(text, strlen(text), &error);
    CHECK(json_integer(json_get(root, "a"), 0) == 2);
    CHECK(strcmp(json_string(json_get(root, "half"), ""), "\xed\xa0\xbe\x41") == 0);
    json_free(root);
}

TEST(json_holds_any_path_as_python_would) {
    const char* paths[][2] = {{"caf\xc3\xa9 \xf0\x9f\xa7\xac", "\"caf\xc3\xa9 \xf0\x9f\xa7\xac\""},
                              {"caf\xe9.fa", "\"caf\\udce9.fa\""},                        // Latin-1
                              {"\xe2\x82", "\"\\udce2\\udc82\""},                         // cut short
                              {"\xc0\xaf", "\"\\udcc0\\udcaf\""},                         // too long for its code
                              {"\xed\xb3\xa9", "\"\\udced\\udcb3\\udca9\""},              // half of a pair
                              {"\xf4\x90\x80\x80", "\"\\udcf4\\udc90\\udc80\\udc80\""}};  // past the last code
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++) {
        Text quoted = {NULL, 0, 0}, object = {NULL, 0, 0};
        json_quote(&quoted, paths[i][0]);
        CHECK(strcmp(quoted.data, paths[i][1]) == 0);
        text_printf(&object, "{\"written\": %s, \"raw\": \"%s\"}", quoted.data, paths[i][0]);
        Error error;
        Json* root = parse(object.data, object.length, &error);
        CHECK(strcmp(json_string(json_get(root, "written"), ""), paths[i][0]) == 0);
        CHECK(strcmp(json_string(json_get(root, "raw"), ""), paths[i][0]) == 0);
        json_free(root);
        free(quoted.data), free(object.data);
    }
}

static void repeat(Text* text, const char* s, int times) {
    for (int i = 0; i < times; i++) text_append(text, s, strlen(s));
}

// Whether a file with an array of `values` numbers, inside `levels` brackets and padded to `bytes`, is read.
static bool json_fits(int levels, int values, size_t bytes, Error* error) {
    Text text = {NULL, 0, 0};
    text_printf(&text, "{\"a\":");
    repeat(&text, "[", levels - 1), repeat(&text, "0,", values - 1), repeat(&text, "0", values > 0);
    repeat(&text, "]", levels - 1), repeat(&text, "}", 1);
    if (bytes) text_printf(&text, "%*s", (int)(bytes - text.length), "");
    put("input", text.data, text.length);
    error->set = false;
    Json* root = json_read("input", error);
    json_free(root), free(text.data);
    return !error->set;
}

TEST(json_limits_are_exact) {
    Error error;
    for (int values = 0; values < 2; values++) {
        CHECK(json_fits(64, values, 0, &error));
        CHECK(!json_fits(65, values, 0, &error) && strstr(error.message, "64 levels"));
    }
    CHECK(json_fits(2, (1 << 20) - 1, 0, &error));  // the array is a value too
    CHECK(!json_fits(2, 1 << 20, 0, &error) && strstr(error.message, "1,048,576 values"));
    CHECK(json_fits(2, 0, 16 << 20, &error));
    CHECK(!json_fits(2, 0, (16 << 20) + 1, &error) && strstr(error.message, "too large"));
}

TEST(json_survives_mutation) {
    int accepted = 0;
    for (uint64_t key = 0; key < MUTATIONS; key++) {
        char bytes[sizeof JSON];
        Error error;
        Json* root = parse(bytes, mutate(bytes, JSON, strlen(JSON), key), &error);
        CHECK((root == NULL) == error.set);
        accepted += root != NULL;
        json_free(root);
    }
    CHECK(accepted > 0 && accepted < MUTATIONS);
}

TEST(fasta_survives_mutation) {
    static const char plain[] = "title\r\n>a one\nMKT AY*\n;note\n>\n\n>b\r1 mk-j.\r\n\xef\xbb\xbf>c\nW";
    static const char utf16[] = "\xff\xfe>\0\x3e\xd8\xec\xdd\n\0M\0K\0\r\0\n\0";
    gzFile zipped = gzopen("input", "wb");
    CHECK(zipped && gzputs(zipped, plain) > 0 && gzclose(zipped) == Z_OK);
    char gzip[256], bytes[256];
    FILE* file = fopen("input", "rb");
    const char* originals[] = {plain, utf16, gzip};
    size_t lengths[] = {sizeof plain - 1, sizeof utf16 - 1, fread(gzip, 1, sizeof gzip, file)};
    CHECK(fclose(file) == 0);
    int accepted[3] = {0};
    for (uint64_t key = 0; key < MUTATIONS; key++) {
        put("input", bytes, mutate(bytes, originals[key % 3], lengths[key % 3], key));
        Error error = NO_ERROR;
        Fasta fasta;
        fasta_open(&fasta, "input", &error);
        while (fasta_next(&fasta, &error)) {
            for (int64_t i = 0; i < fasta.length; i++) CHECK(fasta.residues[i] >= 'A' && fasta.residues[i] <= 'Z');
            for (int64_t i = 0; i < fasta.length; i++) CHECK(esm2_token(fasta.residues[i]) != TOKEN_UNK);
        }
        fasta_close(&fasta);
        CHECK(!error.set || starts_with(error.message, "input:"));
        accepted[key % 3] += !error.set;
    }
    CHECK(accepted[0] > 0 && accepted[1] > 0 && accepted[2] > 0);
}

// Returns how many floats it read.
static int read_all(float* to, int64_t room, Error* error) {
    Safetensors st;
    int64_t count = 0;
    safetensors_open(&st, path_printf("input"), error);
    for (int i = 0; i < st.count && !error->set; i++) {
        int64_t wanted = st.tensors[i].count < room - count ? st.tensors[i].count : room - count;
        if (safetensors_read(to + count, &st, &st.tensors[i], 0, wanted, error)) count += wanted;
    }
    safetensors_close(&st);
    return (int)count;
}

TEST(safetensors_reads_each_type_and_survives_mutation) {
    static const char header[] =
        "{\"__metadata__\":{},\"h\":{\"dtype\":\"F16\",\"shape\":[2,2],\"data_offsets\":[0,8]},"
        "\"b\":{\"dtype\":\"BF16\",\"shape\":[2],\"data_offsets\":[8,12]},"
        "\"i\":{\"dtype\":\"I32\",\"shape\":[],\"data_offsets\":[12,16]}}";
    static const uint16_t data[] = {0x3a00, 0xc000, 0x0001, 0x7bff, 0x3f80, 0xc049, 0xffff, 0xffff};
    const float expected[] = {0.75f, -2, 0x1p-24f, 65504, 1, -3.140625f, -1};
    char file[8 + sizeof header - 1 + sizeof data], bytes[sizeof file];
    uint64_t length = sizeof header - 1;
    memcpy(file, &length, 8), memcpy(file + 8, header, length), memcpy(file + 8 + length, data, sizeof data);
    put("input", file, sizeof file);
    float values[16];
    Error error = NO_ERROR;
    CHECK(read_all(values, 16, &error) == 7 && same_bytes(values, expected, 7));
    for (uint64_t key = 0; key < MUTATIONS; key++) {
        size_t size = mutate(bytes, file, sizeof file, key);
        put("input", bytes, size);
        error.set = false;
        int count = read_all(values, 16, &error);
        CHECK(error.set ? starts_with(error.message, "input:") : count <= 16);
    }
}

// Opens a file with these members in its header and so many bytes after it. Returns the refusal, or "".
static const char* refusal(const char* members, int data_bytes) {
    static Error error;
    Text file = {NULL, 0, 0};
    uint64_t length = strlen(members) + 2;
    text_append(&file, &length, sizeof length);
    text_printf(&file, "{%s}%*s", members, data_bytes, "");
    put("input", file.data, file.length);
    free(file.data);
    Safetensors st;
    error.set = false;
    bool opened = safetensors_open(&st, path_printf("input"), &error);
    safetensors_close(&st);
    CHECK(opened != error.set);
    return opened ? "" : error.message;
}

#define ENTRY(name, shape, offsets) \
    "\"" name "\":{\"dtype\":\"U8\",\"shape\":[" shape "],\"data_offsets\":[" offsets "]}"

TEST(safetensors_wants_each_name_and_byte_once) {
    CHECK(!*refusal("", 0));
    CHECK(!*refusal(ENTRY("b", "2", "1,3") "," ENTRY("empty", "0", "1,1") "," ENTRY("a", "1", "0,1"), 3));
    CHECK(strstr(refusal(ENTRY("a", "1", "0,1") "," ENTRY("b", "1", "1,2") "," ENTRY("a", "1", "2,3"), 3), "a twice"));
    CHECK(strstr(refusal(ENTRY("a", "2", "0,2") "," ENTRY("b", "2", "1,3"), 3), "b does not start where"));
    CHECK(strstr(refusal(ENTRY("a", "1", "0,1") "," ENTRY("b", "1", "2,3"), 3), "b does not start where"));
    CHECK(strstr(refusal(ENTRY("a", "2", "0,2"), 3), "header accounts for"));
    CHECK(strstr(refusal(ENTRY("a", "2", "0,2"), 1), "cut short"));
    CHECK(strstr(refusal(ENTRY("a", "2", "0,2,2"), 2), "a is damaged"));
    CHECK(strstr(refusal(ENTRY("a", "4294967296,4294967296", "0,0"), 0), "a is damaged"));
}

TEST(safetensors_limits_are_exact) {
    CHECK(!*refusal(ENTRY("a", "1,1,1,1,1,1,1,1", "0,1"), 1));
    CHECK(strstr(refusal(ENTRY("a", "1,1,1,1,1,1,1,1,1", "0,1"), 1), "8 dimensions"));
    CHECK(!*refusal(path_printf(ENTRY("%512s", "", "0,1"), "a").s, 1));
    CHECK(strstr(refusal(path_printf(ENTRY("%513s", "", "0,1"), "a").s, 1), "512 bytes"));

    Text members = {NULL, 0, 0};
    text_printf(&members, "\"__metadata__\":{}");
    for (int i = 0; i < 1 << 16; i++) text_printf(&members, "," ENTRY("%d", "0,1,1,1,1,1,1,1", "0,0"), i);
    size_t length = members.length;
    text_printf(&members, "%*s", (int)((16 << 20) - 2 - length), "");
    CHECK(!*refusal(members.data, 0));
    text_printf(&members, " ");
    CHECK(strstr(refusal(members.data, 0), "16 MiB"));
    members.length = length;
    text_printf(&members, "," ENTRY("last", "0", "0,0"));
    CHECK(strstr(refusal(members.data, 0), "65,536 tensors"));
    free(members.data);
}

TEST(numbers_read_well) {
    CHECK(strcmp(with_commas(2839004193).s, "2,839,004,193") == 0 && strcmp(with_commas(-100).s, "-100") == 0);
    CHECK(strcmp(exactly(0.1).s, "0.1") == 0 && strtod(exactly(0.1 + 0.2).s, NULL) == 0.1 + 0.2);
    CHECK(strcmp(as_duration(59.6).s, "1m 00s") == 0 && strcmp(as_duration(7260).s, "2h 01m") == 0);
    CHECK(strcmp(as_duration(15 * 86400 + 3600).s, "15d 01h") == 0);
    CHECK(edit_distance(phrase("kitten"), phrase("sitting")) == 3);
}
