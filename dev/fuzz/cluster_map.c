// Cluster maps. Each id is a word of the file, and the same pairs are read from each of the three layouts.
#include "saved.h"
// ...which must come first.
#include "../../host/cluster_map.h"

static void check_id(const char* id) {
    REQUIRE(*id && strlen(id) <= FASTA_MAX_ID);
    for (; *id; id++) REQUIRE((uint8_t)*id > ' ' && *id != ',' && *id != '"');
}

static void read_pairs(Text* told, Error* error) {
    ClusterMap m;
    if (cluster_map_open(&m, INPUT, error)) start_dripping(m.input);
    for (int64_t line = 1, pairs = 1; cluster_map_next(&m, error); line = m.line, pairs++) {
        REQUIRE(!error->set && m.line >= line && m.pairs == pairs);
        check_id(m.cluster), check_id(m.member);
        text_printf(told, "%s\t%s\n", m.cluster, m.member);
    }
    REQUIRE(error->set || m.pairs > 0);
    cluster_map_close(&m);
}

static bool contains(const char* text, size_t count, const char* word) {
    for (size_t at = 0, length = strlen(word); at + length <= count; at++) {
        if (text[at] == word[0] && memcmp(text + at, word, length) == 0) return true;
    }
    return false;
}

// An id that no layout has to quote, and that is no column's name.
static Phrase tame(const char* id) {
    Phrase p = phrase("x%.20s", id);
    for (char* c = p.s; *c; c++) *c = isalnum((uint8_t)*c) && *c != 'u' ? *c : '_';
    return p;
}

static void read_in_each_layout(const Text* told, const char* text, size_t count) {
    Text pairs = {NULL, 0, 0}, lists = pairs, idmapping = pairs;
    text_printf(&lists, "ur50_id\tur90_id");
    bool plain = is_plain(text, count);
    char *words = (char*)checked(strdup(told->data)), *rest;
    Phrase previous = {""};
    for (char* first = strtok_r(words, "\t", &rest); first; first = strtok_r(NULL, "\t", &rest)) {
        const char* second = strtok_r(NULL, "\n", &rest);
        REQUIRE(second && (!plain || (contains(text, count, first) && contains(text, count, second))));
        Phrase cluster = tame(first), member = tame(second);
        text_printf(&pairs, "%s\t%s\n", cluster.s, member.s);
        text_printf(&idmapping, "P1\tA_B\t\ta; b\t\t\tGO:1\tU100\t%s\t%s\tUPI\t\t9606\n", member.s, cluster.s);
        if (strcmp(previous.s, cluster.s) != 0) text_printf(&lists, "\n%s\t%s", cluster.s, member.s);
        if (strcmp(previous.s, cluster.s) == 0) text_printf(&lists, ",%s", member.s);
        previous = cluster;
    }
    const Text* layouts[] = {&pairs, &lists, &idmapping};
    require_told(&pairs, read_pairs, layouts[count % 3]->data, layouts[count % 3]->length);
    free(words), free(pairs.data), free(lists.data), free(idmapping.data);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    return fuzz_text(read_pairs, read_in_each_layout, data, size);
}
