// The command line of infer_esm2.
#ifndef HOST_INFER_OPTIONS_H
#define HOST_INFER_OPTIONS_H

#include "flags.h"
#include "settings.h"
#include "shards.h"

#define COMMANDS "eval|embed|score"
enum { COMMAND_EVAL, COMMAND_EMBED, COMMAND_SCORE };
enum { POOLING_MEAN, POOLING_CLS, POOLING_RESIDUE };
enum { MARGINALS_MASKED, MARGINALS_WILD_TYPE };

typedef struct {
    int64_t command;
    Path model, fasta, column, out;
    int64_t window, batch_tokens, attention;  // the first two are 0 unless given

    Path data;
    int64_t split, seed;
    bool pseudo;

    int64_t pooling, layer;

    Path mutants, spearman, score_column;
    int64_t first_position, marginals;

    FileList all_fasta, all_mutants;  // as given: a second file must be refused, and not take the place of the first
} Options;

// A heading that starts with a command's name lists the flags that only it takes.
static const Flag OPTIONS[] = {
    HEADING("Usage: infer_esm2 eval  --model DIR (--data DIR [--split NAME] | --fasta FILE)\n"
            "       infer_esm2 embed --model DIR --fasta FILE --out FILE.npy\n"
            "       infer_esm2 score --model DIR --fasta WILD_TYPE [--mutants FILE.csv] --out FILE.csv"),
    HEADING("For all three"),
    OPTION("model", FLAG_PATH, model, 0, 0, "DIR", "a checkpoint, or another Hugging Face folder"),
    OPTION("fasta|csv", FLAG_FILES, all_fasta, 0, 0, "FILE", "proteins as FASTA or a table; - is standard input"),
    OPTION("sequence-column", FLAG_TEXT, column, 0, 0, "NAME", "of that table, if not 'sequence' or the like"),
    OPTION("out", FLAG_PATH, out, 0, 0, "FILE", "the result; a table named .tsv gets tabs"),
    OPTION("max-seq-length", FLAG_INTEGER, window, 4, MAX_LENGTH, "TOKENS",
           "longer proteins go through windows of this size (the model's)"),
    OPTION("micro-batch-tokens", FLAG_INTEGER, batch_tokens, 0, 1 << 20, "N", "bounds memory (as many as are of use)"),
    OPTION("attention", FLAG_CHOICE, attention, 0, 0, "fused|plain", "plain is slow, to rule out the fused kernels"),
    HEADING("eval: perplexity and accuracy, with residues masked as in training"),
    OPTION("data", FLAG_PATH, data, 0, 0, "DIR", "shards, in place of --fasta"),
    OPTION("split", FLAG_CHOICE, split, 0, 0, SPLIT_NAMES, "of the shards (valid)"),
    OPTION("seed", FLAG_INTEGER, seed, 0, 9e18, "N", "decides the masks (those of the trainer's validation)"),
    OPTION("pseudo-perplexity", FLAG_SWITCH, pseudo, 0, 0, "",
           "mask one residue at a time; --out then gets a row for each protein"),
    HEADING("embed: vectors in FILE.npy, and their ids in FILE.ids.csv"),
    OPTION("pooling", FLAG_CHOICE, pooling, 0, 0, "mean|cls|residue",
           "a protein's mean over residues, its <cls>, or a vector for each residue (mean)"),
    OPTION("layer", FLAG_INTEGER, layer, -MAX_LAYERS - 1, MAX_LAYERS, "N",
           "0 is the embedding; -1 is the last, after the final LayerNorm (-1)"),
    HEADING("score: log p(mutant) - log p(wild type)"),
    OPTION("mutants", FLAG_FILES, all_mutants, 0, 0, "FILE",
           "a table with a column 'mutant': A5G, A1P:D2N (every single substitution)"),
    OPTION("first-position", FLAG_INTEGER, first_position, -1e8, 1e8, "N", "the number of the first residue (1)"),
    OPTION("marginals", FLAG_CHOICE, marginals, 0, 0, "masked|wild-type",
           "a pass for each position, or one with nothing masked (masked)"),
    OPTION("spearman", FLAG_TEXT, spearman, 0, 0, "COLUMN", "print the scores' rank correlation with this column"),
    OPTION("score-column", FLAG_TEXT, score_column, 0, 0, "NAME", "of the column that is added (score)"),
    FOREIGN("checkpoint-path", "give --model DIR"),
    FOREIGN("data-path", "give --fasta FILE, which takes CSV too"),
    FOREIGN("results-path", "give --out FILE"),
    FOREIGN("micro-batch-size", "batches are packed here, so give --micro-batch-tokens, or leave it out"),
    FOREIGN("include-embeddings", "use the command embed"),
    FOREIGN("include-hiddens", "use embed --pooling residue"),
    END_OF_FLAGS,
};

// NAME.npy has its ids in NAME.ids.csv. NAME.csv may well be the input.
static inline Path ids_path(const Options* o) {
    return path_printf("%.*s.ids.csv", (int)(strlen(o->out.s) - strlen(".npy")), o->out.s);
}

// Empty if there is none.
static inline Path only_file(FileList given, const char* flag) {
    if (given.count > 1) DIE_USAGE("%s takes one file; run once for each, or join them with cat", flag);
    return path_printf("%s", given.count ? given.paths[0] : "");
}

static inline void check_flags_belong(const Flags* flags, int64_t command) {
    int64_t owner = -1;
    for (const Flag* flag = OPTIONS; flag->names; flag++) {
        if (flag->type == FLAG_HEADING)
            owner = word_index(COMMANDS, phrase("%.*s", (int)strcspn(flag->help, ":"), flag->help).s);
        if (!flags->given[flag - OPTIONS] || owner < 0 || owner == command) continue;
        DIE_USAGE("--%s goes only with %s; remove it", flag_name(flag).s, nth_word(COMMANDS, owner).s);
    }
}

static inline void check_eval_flags(const Flags* flags, const Options* o) {
    if (!o->data.s[0] == !o->fasta.s[0]) DIE_USAGE("eval takes either --data DIR or --fasta FILE; give one");
    if (flag_given(flags, &o->split) && !o->data.s[0]) DIE_USAGE("--split goes only with --data; remove it");
    if (o->column.s[0] && o->data.s[0]) DIE_USAGE("--sequence-column goes only with --fasta; remove it");
    if (flag_given(flags, &o->seed) && o->pseudo) DIE_USAGE("pseudo-perplexity leaves nothing to --seed; remove it");
    if (o->pseudo && !o->out.s[0]) DIE_USAGE("--pseudo-perplexity writes a row for each protein; give --out FILE.csv");
    if (o->out.s[0] && !o->pseudo) DIE_USAGE("eval prints its result; remove --out, or add --pseudo-perplexity");
}

static inline void check_score_flags(const Options* o) {
    if (o->spearman.s[0] && !o->mutants.s[0]) DIE_USAGE("--spearman names a column of --mutants; give that too");
    if (!o->mutants.s[0] && word_index("id|mutant", o->score_column.s) >= 0)
        DIE_USAGE("a scan has a column '%s' already; give another --score-column", o->score_column.s);
    if (strcmp(o->fasta.s, "-") == 0 && strcmp(o->mutants.s, "-") == 0)
        DIE_USAGE("--fasta and --mutants cannot both be standard input; put one in a file");
}

// Whether the path leads to the open file `fd`. A terminal or /dev/null can be shared without harm.
static inline bool is_stream(const char* path, int fd) {
    struct stat file, stream;
    return stat(path, &file) == 0 && fstat(fd, &stream) == 0 && same_inode(file, stream) && !S_ISCHR(file.st_mode);
}

// People keep results beside a model or its data. So of the files in those folders, only tables and vectors may go.
static inline bool is_input(const Options* o, const char* path) {
    const char* files[] = {o->fasta.s, o->mutants.s};
    for (int i = 0; i < 2; i++) {
        if (strcmp(files[i], "-") == 0 ? is_stream(path, STDIN_FILENO) : same_file(path, files[i])) return true;
    }
    Path folder = folder_of(path);
    if (!path_exists(path) || (!same_file(folder.s, o->model.s) && !same_file(folder.s, o->data.s))) return false;
    return !ends_with(path, ".csv") && !ends_with(path, ".tsv") && !ends_with(path, ".npy") &&
           !ends_with(path, ".partial");
}

// A result is first written as NAME.partial, so it takes two names.
static inline void check_output_is_free(const Options* o, Path name) {
    if (is_stream(name.s, STDOUT_FILENO))
        DIE_USAGE("%s is standard output, which gets the summary; give --out a file of its own", name.s);
    Path taken[] = {name, path_printf("%s.partial", name.s)};
    for (int i = 0; i < 2; i++) {
        if (!is_input(o, taken[i].s)) continue;
        DIE_USAGE("%s is an input, and would be written over; give another --out", taken[i].s);
    }
}

static inline void check_out_flag(const Options* o) {
    bool embeds = o->command == COMMAND_EMBED;
    if (embeds && !ends_with(o->out.s, ".npy")) DIE_USAGE("embed writes NumPy's format; give --out FILE.npy");
    if (!embeds && (!o->out.s[0] || strcmp(o->out.s, "-") == 0 || ends_with(o->out.s, ".npy") ||
                    ends_with(o->out.s, ".gz") || ends_with(o->out.s, ".xlsx"))) {
        DIE_USAGE("%s writes a plain table; give --out FILE.csv", nth_word(COMMANDS, o->command).s);
    }
    check_output_is_free(o, o->out);
    if (embeds) check_output_is_free(o, ids_path(o));
}

// Exits after --help, and on bad usage.
static inline void options_parse(Options* o, int argc, char** argv) {
    memset(o, 0, sizeof *o);
    o->split = SPLIT_VALID, o->seed = VALIDATION_SEED, o->layer = -1, o->first_position = 1;
    o->score_column = path_printf("score");
    Flags flags = {OPTIONS, o, {false}};
    int has_command = argc > 1 && argv[1][0] != '-';
    o->command = has_command ? word_index(COMMANDS, argv[1]) : -1;
    if (has_command && o->command < 0) DIE_USAGE("'%s' is no command; give eval, embed or score, or --help", argv[1]);
    flags_parse(&flags, argc - has_command, argv + has_command);
    if (!has_command) DIE_USAGE("start with a command: eval, embed or score; see --help");

    check_flags_belong(&flags, o->command);
    o->fasta = only_file(o->all_fasta, "--fasta"), o->mutants = only_file(o->all_mutants, "--mutants");
    if (!o->model.s[0]) DIE_USAGE("give --model DIR, such as results/best");
    if (o->command == COMMAND_EVAL) check_eval_flags(&flags, o);
    if (o->command != COMMAND_EVAL && !o->fasta.s[0]) DIE_USAGE("give the proteins with --fasta FILE");
    if (o->command == COMMAND_SCORE) check_score_flags(o);
    if (o->command != COMMAND_EVAL || o->pseudo) check_out_flag(o);
}

#endif
