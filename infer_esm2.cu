// Uses a trained model: measures it, turns proteins into vectors, and scores mutants. docs/using.md is the manual.
//
// Each command asks about its proteins in turn, and has two functions that take the answers as they come back:
// host/pipeline.h stands between them and the model.
#include "esm2.cuh"
#include "host/inference.h"
#include "host/mutant_table.h"
#include "host/npy.h"

// Marks tokens first up to end of a protein as the targets, in memory that the caller frees.
static Token* targets_from(const Protein* protein, int64_t first, int64_t end) {
    Token* targets = NEW(Token, protein->length + 2);
    memset(targets, NO_TARGET, (size_t)protein->length + 2);
    memcpy(targets + first, protein->tokens + first, (size_t)(end - first));
    return targets;
}

// About the residues for which `wanted` is true, or without that, about all.
static void ask_about_residues(Inference* run, const Protein* p, const bool* wanted, bool masks_each) {
    Token* targets = targets_from(p, 1, p->length + 1);
    for (int64_t i = 0; wanted && i < p->length; i++) {
        if (!wanted[i]) targets[1 + i] = NO_TARGET;
    }
    if (masks_each) {
        pipeline_ask_each_masked(&run->pipeline, p, targets);
    } else {
        pipeline_ask(&run->pipeline, p, p->tokens, targets);
    }
    free(targets);
}

// The `count` numbers of an answer. In a result, NaN means a record with no sequence, so the model must not give any.
static const real* finite_values(const Answer* a, int count) {
    bool finite = true;
    for (int i = 0; i < count; i++) finite &= isfinite(a->values[i]) != 0;
    if (finite) return a->values;
    DIE("the model's numbers for '%s' are not finite; try another checkpoint, or --attention plain", a->id);
}

// ---------------------------------------------------------------------------------------------------------------------
// eval
//
// Perplexity is e to the mean loss: the model is as unsure as if it chose among so many letters. With training's masks,
// one pass tests 15% of a protein. Pseudo-perplexity tests every residue, with all the others in sight.

typedef struct {
    int64_t targets, correct;
    double loss;  // summed
} Marks;

typedef struct {
    Marks all, protein;
    TableWriter* table;  // or NULL
} Evaluation;

static void eval_answer(void* context, const Answer* a) {
    Marks* marks = &((Evaluation*)context)->protein;
    const real* logits = finite_values(a, VOCAB);
    int best = 0;
    double sum = 0;
    for (int v = 1; v < VOCAB; v++) best = logits[v] > logits[best] ? v : best;
    for (int v = 0; v < VOCAB; v++) sum += expf(logits[v] - logits[best]);  // less the largest, so none overflows
    marks->loss += log(sum) + logits[best] - logits[a->label];              // -log softmax(logits)[label]
    marks->correct += best == a->label;
    marks->targets++;
}

static void eval_end(void* context, const char* id, int64_t length) {
    Evaluation* e = (Evaluation*)context;
    Marks m = e->protein;
    e->all.targets += m.targets, e->all.correct += m.correct, e->all.loss += m.loss;
    memset(&e->protein, 0, sizeof e->protein);
    if (!e->table) return;
    table_put(e->table, id);
    table_put_integer(e->table, length);
    table_put_number(e->table, length ? exp(m.loss / (double)length) : NAN);
    table_put_number(e->table, length ? -m.loss : NAN);
    table_put_number(e->table, length ? (double)m.correct / (double)length : NAN);
    table_end_row(e->table);
}

// The mask is drawn for the whole protein, and only then is that cut into windows.
static void ask_as_in_training(Inference* run, const Protein* p) {
    Sample s = {0, 0, NEW(Token, p->length + 2), NEW(Token, p->length + 2)};
    esm2_make_sample(&s, p->tokens + 1, p->length, (int)p->length + 2, (uint64_t)run->options.seed, p->number);
    pipeline_ask(&run->pipeline, p, s.tokens, s.targets);
    free(s.tokens), free(s.targets);
}

static void eval(Inference* run) {
    static const char* const columns[] = {"id", "length", "pseudo_perplexity", "log_likelihood", "accuracy", NULL};
    const Options* o = &run->options;
    TableWriter table;
    Evaluation e = {{0, 0, 0}, {0, 0, 0}, o->pseudo ? &table : NULL};
    if (e.table) table_writer_open(&table, o->out, &run->error), table_put_header(&table, columns);
    Receiver receiver = {ANSWER_LOGITS, 0, &e, eval_answer, eval_end};
    inference_start(run, receiver, /*masks_each=*/o->pseudo);
    for (const Protein* p; (p = inference_next(run)) != NULL;) {
        if (o->pseudo) {
            ask_about_residues(run, p, NULL, /*masks_each=*/true);
        } else {
            ask_as_in_training(run, p);
        }
        pipeline_end_protein(&run->pipeline, p);
    }
    inference_finish(run, o->pseudo ? "their rows have no numbers" : "they have nothing to mask");
    if (e.all.targets == 0) DIE("no residue was masked; give more proteins, or use --pseudo-perplexity");
    if (e.table) table_writer_finish(&table);
    die_on(&run->error);

    double loss = e.all.loss / (double)e.all.targets;
    printf("proteins    %" PRId64 "\ntargets     %" PRId64 "\n", run->proteins.seen.proteins, e.all.targets);
    printf("loss        %.6f\n%-10s  %.4f\n", loss, o->pseudo ? "pseudo_perplexity" : "perplexity", exp(loss));
    printf("accuracy    %.6f\n", (double)e.all.correct / (double)e.all.targets);
}

// ---------------------------------------------------------------------------------------------------------------------
// embed
//
// A vector is the residual stream at some layer. The mean and <cls> are both sums, over all residues or over one token.

typedef struct {
    int64_t pooling, rows;
    int C;
    double* sum;  // (C) over the windows of one protein
    float* row;   // (C)
    Draft array;
    TableWriter ids;
} Embedding;

static void embed_answer(void* context, const Answer* a) {
    Embedding* e = (Embedding*)context;
    const real* vector = finite_values(a, e->C);
    if (e->pooling == POOLING_RESIDUE) {
        output_write(&e->array.out, vector, sizeof(float) * (size_t)e->C);
    } else {
        for (int c = 0; c < e->C; c++) e->sum[c] += vector[c];
    }
}

static void embed_end(void* context, const char* id, int64_t length) {
    Embedding* e = (Embedding*)context;
    table_put(&e->ids, id);
    table_put_integer(&e->ids, length);
    table_put_integer(&e->ids, e->rows);
    table_end_row(&e->ids);
    e->rows += e->pooling == POOLING_RESIDUE ? length : 1;
    if (e->pooling == POOLING_RESIDUE) return;
    double summed = e->pooling == POOLING_MEAN ? (double)length : 1;
    for (int c = 0; c < e->C; c++) e->row[c] = length ? (float)(e->sum[c] / summed) : NAN, e->sum[c] = 0;
    output_write(&e->array.out, e->row, sizeof(float) * (size_t)e->C);
}

static void embed(Inference* run) {
    static const char* const columns[] = {"id", "length", "offset", NULL};
    static Embedding e;
    const Options* o = &run->options;
    e.pooling = o->pooling, e.C = run->config.width, e.sum = NEW(double, e.C), e.row = NEW(float, e.C);
    draft_open(&e.array, o->out, &run->error), npy_start(&e.array.out);
    table_writer_open(&e.ids, ids_path(o), &run->error), table_put_header(&e.ids, columns);
    int layer = (int)(o->layer < 0 ? o->layer + run->config.layers + 1 : o->layer);
    AnswerKind kind = o->pooling == POOLING_RESIDUE ? ANSWER_VECTORS : ANSWER_SUMS;
    Receiver receiver = {kind, layer, &e, embed_answer, embed_end};
    inference_start(run, receiver, /*masks_each=*/false);
    for (const Protein* p; (p = inference_next(run)) != NULL;) {
        Token* targets = o->pooling == POOLING_CLS ? targets_from(p, 0, 1) : targets_from(p, 1, p->length + 1);
        if (p->length > 0) pipeline_ask(&run->pipeline, p, p->tokens, targets);
        pipeline_end_protein(&run->pipeline, p);
        free(targets);
    }
    inference_finish(run, o->pooling == POOLING_RESIDUE ? "they have an id and no vectors" : "their vectors are NaN");

    Draft* drafts[] = {&e.array, &e.ids.draft};
    npy_finish(&e.array.out, e.C);
    table_writer_close(&e.ids);
    drafts_publish(drafts, 2, &run->error);
    free(e.sum), free(e.row);
    die_on(&run->error);
    printf("vectors     %s, %" PRId64 " x %d\nids         %s\n", o->out.s, e.rows, e.C, ids_path(o).s);
}

// ---------------------------------------------------------------------------------------------------------------------
// score
//
// A substitution's score is log p(new letter) - log p(old letter) at its position (Meier et al., 2021). The softmax's
// denominator cancels, which leaves a difference of two logits.

typedef struct {
    TableWriter table;
    int64_t first_position;
} Scan;

static void scan_answer(void* context, const Answer* a) {
    Scan* scan = (Scan*)context;
    const real* logits = finite_values(a, VOCAB);
    int64_t position = scan->first_position + a->position - 1;
    for (const char* to = "ACDEFGHIKLMNPQRSTVWY"; *to; to++) {
        Token token = esm2_token(*to);
        if (token == a->label) continue;
        table_put(&scan->table, a->id);
        table_put(&scan->table, phrase("%s%" PRId64 "%c", esm2_token_name(a->label), position, *to).s);
        table_put_number(&scan->table, (double)logits[token] - logits[a->label]);
        table_end_row(&scan->table);
    }
}

// Every single substitution of every protein.
static void score_all(Inference* run) {
    const Options* o = &run->options;
    bool masks_each = o->marginals == MARGINALS_MASKED;
    const char* const columns[] = {"id", "mutant", o->score_column.s, NULL};
    Scan scan;
    scan.first_position = o->first_position;
    table_writer_open(&scan.table, o->out, &run->error), table_put_header(&scan.table, columns);
    Receiver receiver = {ANSWER_LOGITS, 0, &scan, scan_answer, NULL};
    inference_start(run, receiver, masks_each);
    for (const Protein* p; (p = inference_next(run)) != NULL;) {
        ask_about_residues(run, p, NULL, masks_each);
        pipeline_end_protein(&run->pipeline, p);
    }
    inference_finish(run, "they have no mutants");
    table_writer_finish(&scan.table);
    die_on(&run->error);
    printf("scores      %s\n", o->out.s);
}

static void keep_logits(void* logits, const Answer* a) {
    memcpy((real*)logits + (a->position - 1) * VOCAB, finite_values(a, VOCAB), sizeof(real) * VOCAB);
}

// Several substitutions are taken as independent, and add up.
static double score_of(const Mutant* mutant, const real* logits, int64_t first_position) {
    double score = 0;
    for (const Substitution* s = mutant->changes; s < mutant->changes + mutant->count; s++) {
        const real* row = logits + (s->position - first_position) * VOCAB;
        score += (double)row[esm2_token(s->to)] - row[esm2_token(s->from)];
    }
    return score;
}

static void print_spearman(MutantTable* table) {
    double correlation = spearman(table->pairs, table->num_pairs);
    printf("measured    %" PRId64 "\nspearman    %.6f\n", table->num_pairs, correlation);
    if (isnan(correlation)) note("warning: there is no correlation unless both the scores and the measurements vary");
}

// The model sees only the wild type, so a million mutants cost no more than its positions.
static void score_table(Inference* run) {
    const Options* o = &run->options;
    bool masks_each = o->marginals == MARGINALS_MASKED;
    Protein protein = inference_only_protein(run);
    static MutantTable table;
    mutant_table_open(&table, o, &protein, &run->error);
    real* logits = NEW(real, protein.length * VOCAB);
    Receiver receiver = {ANSWER_LOGITS, 0, logits, keep_logits, NULL};
    inference_start(run, receiver, masks_each);
    ask_about_residues(run, &protein, table.mutated, masks_each);
    pipeline_end_protein(&run->pipeline, &protein);
    inference_finish(run, "");
    while (mutant_table_next(&table, &run->error)) {
        mutant_table_put(&table, score_of(&table.mutant, logits, o->first_position));
    }
    table_writer_finish(&table.out);
    die_on(&run->error);
    printf("scores      %s\nmutants     %" PRId64 "\n", o->out.s, table.rows);
    if (table.unusual) {
        note("warning: mutants with a change to X, B, Z, U or O: %s; they were scored as those letters, so remove any "
             "that stand for a stop or a deletion",
             with_commas(table.unusual).s);
    }
    if (o->spearman.s[0]) print_spearman(&table);
    mutant_table_close(&table);
    free(logits), free(protein.tokens);
}

int main(int argc, char** argv) {
    static Inference run;
    const Options* o = &run.options;
    program_start(PROGRAM("infer_esm2"));
    options_parse(&run.options, argc, argv);
    inference_open(&run);
    if (o->command == COMMAND_EVAL) eval(&run);
    if (o->command == COMMAND_EMBED) embed(&run);
    if (o->command == COMMAND_SCORE && o->mutants.s[0]) score_table(&run);
    if (o->command == COMMAND_SCORE && !o->mutants.s[0]) score_all(&run);
    finish_stdout();
    return 0;
}
