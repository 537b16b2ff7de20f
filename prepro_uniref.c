// Turns proteins into the token shards that train_esm2 reads, and shards back into FASTA. docs/data.md is the manual.
//
// From a file's bytes to the shards, in host/: input.h unpacks, fasta.h and table.h parse, intake.h tokenizes, corpus.h
// chooses and splits, members.h fills the clusters, and shard_writer.h writes what shards.h reads.
#include "esm2.cuh"
#include "host/file_ranges.h"
#include "host/members.h"

// The input files, by their flags and in the order they are read.
typedef enum { FILES_EXCLUDE, FILES_TEST, FILES_VALID, FILES_FASTA, FILES_CSV, FILES_MAP, FILES_MEMBERS, ROLES } Role;
#define ROLE_NAMES "exclude|test|valid|fasta|csv|clusters|members"

typedef struct {
    FileList files[ROLES];
    Path column, out, dump;
    Rules rules;
    int64_t split;
    bool overwrite;
} Options;

#define FILES(name, role, value, help) OPTION(name, FLAG_FILES, files[role], 0, 0, value, help)

static const Flag OPTIONS[] = {
    HEADING("Usage: prepro_uniref --fasta FILE... [--out DIR]    turn proteins into shards for train_esm2\n"
            "       prepro_uniref --dump DIR [--split NAME]      print shards as FASTA"),
    HEADING("Input, plain or gzip; - is standard input, and x[000..049] is x000.csv to x049.csv"),
    FILES("fasta", FILES_FASTA, "FILE...", "proteins, each of which represents a cluster"),
    FILES("csv", FILES_CSV, "FILE...", "the same, as tables with a column of sequences"),
    OPTION("sequence-column", FLAG_TEXT, column, 0, 0, "NAME", "that column, if not 'sequence', 'text' or the like"),
    FILES("members", FILES_MEMBERS, "FILE...", "proteins to train on, one from each cluster an epoch"),
    FILES("clusters", FILES_MAP, "MAP", "their clusters: from MMseqs2, BioNeMo, or idmapping_selected.tab"),
    HEADING("What to keep"),
    OPTION("min-length", FLAG_INTEGER, rules.min_length, 1, RECORD_MAX_TOKENS, "N", "drop proteins of fewer residues"),
    OPTION("max-length", FLAG_INTEGER, rules.max_length, 1, RECORD_MAX_TOKENS, "N", "drop proteins of more residues"),
    OPTION("max-members", FLAG_INTEGER, rules.max_members, 1, UINT32_MAX, "N", "sample larger clusters down to this"),
    FILES("exclude", FILES_EXCLUDE, "FILE...", "drop these: ids, one to a line, or FASTA"),
    HEADING("What to hold out"),
    OPTION("valid-fraction", FLAG_REAL, rules.valid_fraction, 0, 1, "X", "share held out for validation (0.005)"),
    OPTION("test-fraction", FLAG_REAL, rules.test_fraction, 0, 1, "X", "share held out for testing (0)"),
    OPTION("seed", FLAG_INTEGER, rules.seed, 0, 9e18, "N", "decides which proteins are held out, and sampled (42)"),
    FILES("valid", FILES_VALID, "FILE...", "your own validation set, in place of --valid-fraction"),
    FILES("test", FILES_TEST, "FILE...", "your own test set, in place of --test-fraction"),
    HEADING("Output"),
    OPTION("out", FLAG_PATH, out, 0, 0, "DIR", "where the shards go (data/shards)"),
    OPTION("overwrite", FLAG_SWITCH, overwrite, 0, 0, "", "replace the shards there, once the new ones are complete"),
    HEADING("Printing shards"),
    OPTION("dump", FLAG_PATH, dump, 0, 0, "DIR", "check every record, and print it with its id"),
    OPTION("split", FLAG_CHOICE, split, 0, 0, SPLIT_NAMES, "print only this split (all three, in that order)"),
    END_OF_FLAGS,
};

static void check_options(const Options* o, const Flags* flags) {
    const Rules* r = &o->rules;
    int maps = o->files[FILES_MAP].count, pipes = 0;
    if (o->files[FILES_FASTA].count + o->files[FILES_CSV].count == 0) {
        DIE_USAGE("give --fasta FILE or --csv FILE to make shards, or --dump DIR; see --help");
    }
    if ((maps > 0) != (o->files[FILES_MEMBERS].count > 0)) DIE_USAGE("--members and --clusters go together; give both");
    if (maps > 1) DIE_USAGE("--clusters takes one map; join them with cat");
    if (!maps && flag_given(flags, &r->max_members)) DIE_USAGE("--max-members goes only with --members; remove it");
    if (r->min_length > r->max_length) DIE_USAGE("--min-length is above --max-length; swap them");
    if (o->files[FILES_VALID].count && r->valid_fraction > 0) DIE_USAGE("give --valid or --valid-fraction, not both");
    if (o->files[FILES_TEST].count && r->test_fraction > 0) DIE_USAGE("give --test or --test-fraction, not both");
    if (r->valid_fraction + r->test_fraction >= 1) {
        DIE_USAGE("--valid-fraction and --test-fraction leave nothing to train on; keep their sum below 1");
    }
    for (const FileList* list = o->files; list < o->files + ROLES; list++) {
        for (int i = 0; i < list->count; i++) pipes += strcmp(list->paths[i], "-") == 0;
    }
    if (pipes > 1) DIE_USAGE("standard input can be read only once; give - once");
}

static Options parse_options(int argc, char** argv) {
    Options o;
    memset(&o, 0, sizeof o);
    o.out = path_printf("data/shards"), o.split = -1;
    o.rules.seed = 42, o.rules.min_length = 1, o.rules.max_length = RECORD_MAX_TOKENS, o.rules.max_members = UINT32_MAX;
    Flags flags = {OPTIONS, &o, {false}};
    flags_parse(&flags, argc, argv);
    if (!flag_given(&flags, &o.rules.valid_fraction) && o.files[FILES_VALID].count == 0) o.rules.valid_fraction = 0.005;
    bool dumping = flag_given(&flags, &o.dump);
    if (!dumping) check_options(&o, &flags);
    for (int i = 0; OPTIONS[i].names; i++) {
        bool for_dump = OPTIONS[i].offset == offsetof(Options, dump) || OPTIONS[i].offset == offsetof(Options, split);
        if (!flags.given[i] || for_dump == dumping) continue;
        DIE_USAGE("--%s %s with --dump; remove it", OPTIONS[i].names, dumping ? "does not go" : "goes only");
    }
    return o;
}

// ---------------------------------------------------------------------------------------------------------------------
// Proteins to shards

static void read_representatives(Corpus* c, Intake* intake, const Options* o) {
    const FileList* excluded = &o->files[FILES_EXCLUDE];
    for (int i = 0; i < excluded->count; i++) exclusions_read(&c->exclusions, intake, excluded->paths[i]);
    for (int role = FILES_TEST; role <= FILES_CSV; role++) {
        c->reading = role == FILES_TEST ? SPLIT_TEST : role == FILES_VALID ? SPLIT_VALID : SPLIT_TRAIN;
        int64_t before = c->representatives;
        const FileList* list = &o->files[role];
        for (int i = 0; i < list->count; i++) intake_file(intake, list->paths[i], role == FILES_CSV, corpus_take, c);
        if (list->count > 0 && c->representatives == before) {
            error_set(intake->error, "%s: no record has a sequence; give proteins, as FASTA or a table",
                      list->paths[0]);
        }
    }
    if (intake->error->set) return;
    meter_stage(&intake->meter, "removing duplicates");
    corpus_settle(c);
}

static void read_members(Corpus* c, Intake* intake, ClusterMap* map, const FileList* files) {
    Members members;
    members_open(&members, c, map, &intake->meter, intake->error);
    for (int i = 0; i < files->count; i++) intake_file(intake, files->paths[i], false, members_take, &members);
    members_close(&members);
    if (intake->error->set) return;
    meter_stage(&intake->meter, "forming clusters");
    if (members_settle(c) > 0) return;
    meter_clear(&intake->meter);
    note("warning: no member is left to train on; check that the map has the ids of --members");
}

static void check_something_is_left(const Tally* t, Error* error) {
    if (t->records[SPLIT_TRAIN] > 0) return;
    int worst = DROP_EMPTY;
    for (int fate = DROP_EMPTY; fate < FATES; fate++) worst = t->fates[fate] > t->fates[worst] ? fate : worst;
    if (t->fates[worst] == 0 || (t->fates[KEPT] > 0 && worst != DROP_HELD_OUT)) {
        error_set(error, "every protein was held out; give more, or lower --valid-fraction and --test-fraction");
    }
    error_set(error, "nothing is left to train on: of %s records, %s were dropped %s; give more, or drop fewer",
              with_commas(t->read).s, with_commas(t->fates[worst]).s, FATE_NAMES[worst][1]);
}

// The list is cut short before it would make the manifest too large to read.
static void files_json(Text* text, const char* flag, const FileList* files) {
    enum { ENOUGH_BYTES = 1 << 20 };
    text_printf(text, "\n    \"%s\": [", flag);
    for (int i = 0; i < files->count; i++) {
        if (i > 0) text_printf(text, ", ");
        if (text->length > ENOUGH_BYTES) {
            text_printf(text, "\"and %d more\"", files->count - i);
            break;
        }
        json_quote(text, files->paths[i]);
    }
    text_printf(text, "],");
}

// What was asked for, and what came of it.
static Text summary_json(const Tally* t, const Options* o) {
    Text text = {NULL, 0, 0};
    const Rules* r = &o->rules;
    text_printf(&text, "{");
    for (int role = 0; role < ROLES; role++) {
        const FileList* files = &o->files[role];
        if (files->count > 0 || role == FILES_FASTA) files_json(&text, nth_word(ROLE_NAMES, role).s, files);
    }
    text_printf(&text, "\n    \"seed\": %" PRId64 ", \"valid_fraction\": %s, \"test_fraction\": %s,", r->seed,
                exactly(r->valid_fraction).s, exactly(r->test_fraction).s);
    text_printf(&text, "\n    \"min_length\": %" PRId64 ", \"max_length\": %" PRId64, r->min_length, r->max_length);
    if (r->max_members < UINT32_MAX) text_printf(&text, ", \"max_members\": %" PRId64, r->max_members);
    tally_json(&text, t);
    text_printf(&text, "\n  }");
    return text;
}

static void write_set(Corpus* c, Intake* intake, const Options* o) {
    meter_stage(&intake->meter, "writing the index");
    c->tally.read = intake->records;
    c->tally.repairs = intake->repairs;
    corpus_sweep(c);
    check_something_is_left(&c->tally, intake->error);
    if (intake->error->set) return;
    if (c->tally.clustered) members_gather(c);
    Text summary = summary_json(&c->tally, o);
    shard_writer_finish(&c->writer, summary.data);
    free(summary.data);
}

// Other programs have files named manifest.json too. One that is not even JSON may be ours, and damaged.
static void check_nothing_is_lost(const Options* o, Error* error) {
    Path path = path_in(o->out.s, SHARDS_MANIFEST);
    if (!path_exists(path.s)) return;
    Error damage = NO_ERROR;
    Json* manifest = json_read(path.s, &damage);
    if (manifest && !json_get(manifest, "token_file_bytes") &&
        strcmp(json_string(json_get(manifest, "format"), ""), SHARDS_FORMAT) != 0) {
        error_set(error, "%s is not that of shards; move it away, or give another --out", path.s);
    } else if (!o->overwrite) {
        error_set(error, "%s already holds shards; add --overwrite to replace them, or give another --out", o->out.s);
    }
    json_free(manifest);
}

// Whatever can fail at once does so before the long reading starts.
static void start(Corpus* c, Intake* intake, ClusterMap* map, const Options* o) {
    memset(c, 0, sizeof *c);
    c->rules = o->rules;
    c->tally.clustered = o->files[FILES_MAP].count > 0;
    for (const FileList* list = o->files; list < o->files + ROLES; list++) {
        for (int i = 0; i < list->count; i++) meter_expect(&intake->meter, list->paths[i]);
    }
    for (int i = 0; i < o->files[FILES_MEMBERS].count; i++) intake_preview(intake, o->files[FILES_MEMBERS].paths[i]);
    map->input = NULL;
    if (c->tally.clustered) cluster_map_open(map, o->files[FILES_MAP].paths[0], intake->error);
    shard_writer_open(&c->writer, o->out, intake->error);
    check_nothing_is_lost(o, intake->error);
    shard_writer_clean_up_on_signals(&c->writer);
}

static void make_shards(const Options* o, Error* error) {
    Corpus c;
    ClusterMap map;
    Intake intake = {meter_start(), o->column.s[0] ? o->column.s : NULL, 0, {0, 0}, error};
    start(&c, &intake, &map, o);
    read_representatives(&c, &intake, o);
    if (c.tally.clustered) read_members(&c, &intake, &map, &o->files[FILES_MEMBERS]);
    exclusions_close(&c.exclusions, &c.tally.unmatched[ODD_EXCLUSION]);
    if (!error->set) write_set(&c, &intake, o);
    shard_writer_close(&c.writer);
    cluster_map_close(&map);
    meter_clear(&intake.meter);
    if (!error->set) tally_print(&c.tally), printf("wrote    %s\n", o->out.s);
    free(c.ids), free(c.tally.of_length);
}

// ---------------------------------------------------------------------------------------------------------------------
// Shards to FASTA

static void dump_shards(const Options* o, Error* error) {
    Shards shards;
    Record record = {NULL, NULL, 0, 0, NULL, 0};
    char* letters = NEW(char, RECORD_MAX_TOKENS);
    shards_open(&shards, o->dump.s, error);
    for (int split = 0; split < SPLITS && !error->set && shards.splits[split].addresses; split++) {
        if (o->split >= 0 && o->split != split) continue;
        for (int64_t r = 0; r < shards.splits[split].records && !ferror(stdout); r++) {
            if (!shards_read(&record, &shards, split, r, VOCAB, error)) break;
            for (int64_t i = 0; i < record.length; i++) letters[i] = esm2_token_name(record.tokens[i])[0];
            printf(">%.*s\n%.*s\n", (int)record.id_length, record.id, (int)record.length, letters);
        }
    }
    shards_close(&shards);
    free(letters);
    free(record.buffer);
}

int main(int argc, char** argv) {
    program_start("prepro_uniref");
    Options options = parse_options(argc, argv);
    Error error = NO_ERROR;
    for (int role = 0; role < ROLES; role++) {
        files_expand(&options.files[role], phrase("--%.20s", nth_word(ROLE_NAMES, role).s).s, &error);
    }
    if (options.dump.s[0]) {
        dump_shards(&options, &error);
    } else if (!error.set) {
        make_shards(&options, &error);
    }
    for (int role = 0; role < ROLES; role++) files_free(&options.files[role]);
    die_on(&error);
    finish_stdout();
    return 0;
}
