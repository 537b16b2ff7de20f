// A result that takes long to write. It grows as NAME.partial and gets its name only when it is whole, so that
// neither a failure nor a signal leaves half of one, or costs the one that was there before.
#ifndef HOST_DRAFT_H
#define HOST_DRAFT_H

#include "files.h"

typedef struct {
    Output out;
    Path name;
    int lock;     // a descriptor of the partial file, held until that has been renamed
    bool direct;  // a pipe or a device, which is written as it is and must never be replaced
} Draft;

enum { MAX_DRAFTS = 2 };

static Path unfinished_drafts[MAX_DRAFTS];
static volatile sig_atomic_t num_unfinished_drafts;

static void discard_drafts(void) {
    for (int i = 0; i < num_unfinished_drafts; i++) (void)unlink(unfinished_drafts[i].s);
}

static void discard_drafts_and_die(int number) {
    discard_drafts();
    if (getpid() == 1) _exit(128 + number);  // a container's first process would survive the signal
    (void)signal(number, SIG_DFL);
    (void)raise(number);
}

static inline void discard_at_exit(Path partial) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGUSR1};
    if (num_unfinished_drafts == MAX_DRAFTS || atexit(discard_drafts) != 0) abort();
    unfinished_drafts[num_unfinished_drafts] = partial;
    num_unfinished_drafts = num_unfinished_drafts + 1;
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        if (signal(numbers[i], discard_drafts_and_die) == SIG_IGN) (void)signal(numbers[i], SIG_IGN);  // as under nohup
    }
}

// A link stays a link, and the file that it leads to is replaced.
static inline Path followed(Path path) {
    char* target = realpath(path.s, NULL);
    struct stat status;
    if (target && lstat(path.s, &status) == 0 && S_ISLNK(status.st_mode)) path = path_printf("%s", target);
    free(target);
    return path;
}

// Write with output_write(&draft->out, ...), and end with drafts_publish.
static inline void draft_open(Draft* draft, Path name, Error* error) {
    struct stat status;
    draft->direct = stat(name.s, &status) == 0 && !S_ISREG(status.st_mode);
    draft->name = draft->direct ? name : followed(name);
    draft->lock = -1;
    Path partial = draft->direct ? name : path_printf("%s.partial", draft->name.s);
    if (is_folder(name.s)) error_set(error, "%s is a folder; give the name of a file", name.s);
    if (!draft->direct && !error->set) {
        draft->lock = open(partial.s, O_WRONLY | O_CREAT | O_NOFOLLOW, 0666);
        if (draft->lock < 0) {
            write_failed(error, name.s);
        } else if (flock(draft->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
            error_set(error, "%s: another job is writing it; wait for that, or choose another name", name.s);
        } else {
            discard_at_exit(partial);
        }
    }
    output_open(&draft->out, partial, error);
}

// Names all the drafts of this program. They belong together, so the first is absent while the others change: whoever
// finds it can trust the rest.
static inline void drafts_publish(Draft* const* drafts, int count, Error* error) {
    for (int i = 0; i < count; i++) output_close(&drafts[i]->out);
    if (error->set) return;
    num_unfinished_drafts = 0;  // they are whole now, and worth keeping even if they cannot be renamed
    if (count > 1 && !drafts[0]->direct) (void)unlink(drafts[0]->name.s);
    for (int i = count - 1; i >= 0; i--) {
        if (drafts[i]->direct) continue;
        move(drafts[i]->out.path, drafts[i]->name, error);
        (void)close(drafts[i]->lock);
    }
}

#endif
