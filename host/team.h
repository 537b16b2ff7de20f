// Making sure of the ranks: at the start, that each has a device of its own and that their sums are right and fast;
// at each save, that they still have one model.
#ifndef HOST_TEAM_H
#define HOST_TEAM_H

#include "lock.h"
#include "machine.h"

typedef struct {
    Phrase host, kernel, device, cores;
} Member;

// As Linux lists them: "0-15,32-47".
static inline Phrase allowed_cores(void) {
    Path status = read_small_file("/proc/self/status");
    const char* line = strstr(status.s, "Cpus_allowed_list:\t");
    if (!line) return phrase("unknown");
    line += strlen("Cpus_allowed_list:\t");
    return phrase("%.*s", (int)strcspn(line, "\n"), line);
}

// One core may show as two threads: "3,67" or "6-7".
static inline bool is_one_core(Phrase cores) {
    Path siblings = read_small_file(
        path_printf("/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list", strtol(cores.s, NULL, 10)).s);
    return strspn(cores.s, "0123456789") == strlen(cores.s) || strcmp(siblings.s, path_printf("%s\n", cores.s).s) == 0;
}

// A GPU's number depends on which ones a rank is shown. The id that follows it in brackets does not.
static inline bool share_a_gpu(const Member* a, const Member* b) {
    const char *one = strchr(a->device.s, '('), *other = strchr(b->device.s, '(');
    return one && other && strcmp(one, other) == 0 && strcmp(a->kernel.s, b->kernel.s) == 0;
}

static inline void team_introduce(void) {
    Member own = {world.host, kernel_id(), machine_device_id(), allowed_cores()}, *all = NEW(Member, world.ranks);
    world_gather(all, &own, sizeof own);
    for (int r = 0; r < world.ranks; r++) {
        for (int other = 0; other < r; other++) {
            if (!share_a_gpu(&all[r], &all[other])) continue;
            DIE("ranks %d and %d both have %s on %s; start one rank for each GPU", other, r, all[r].device.s,
                all[r].host.s);
        }
    }
    for (int r = 0; r < world.ranks && world.rank == 0; r++) {
        (void)fprintf(stderr, "rank %-3d %s, %s, cores %s\n", r, all[r].host.s, ON_GPU ? all[r].device.s : "CPU",
                      all[r].cores.s);
    }
    free(all);
    // Only a machine full of CPU ranks, each meant to have one thread, is right to give each a single core.
    bool wants_more =
        ON_GPU || number_in("OMP_NUM_THREADS", 1) > 1 || sysconf(_SC_NPROCESSORS_ONLN) > world.local_ranks;
    int pinned = world_first(wants_more && is_one_core(own.cores));
    if (pinned >= 0) {
        note("warning: rank %d and all of its threads are bound to one core; give mpirun --bind-to none, or srun "
             "--cpus-per-task",
             pinned);
    }
}

// mpirun binds a single rank to a core too, so that one is introduced as well.
static inline Team team_form(bool launched) {
    Team team = {world.rank, world.ranks, NULL};
    if (launched) team_introduce();
    if (world.ranks > 1) team.link = machine_connect();
    return team;
}

// Sums known numbers in the model's gradients, the way that training will. The rate is NCCL's "bus bandwidth", the
// bytes that each rank sends a second: a fabric that has fallen back to sockets shows at once.
static inline void team_check_sums(Model* m) {
    if (world.ranks == 1) return;
    enum { MOST = 1 << 25, ROUNDS = 3 };
    int64_t n = m->params.size < MOST ? m->params.size : (int64_t)MOST;
    float *values = NEW(float, n), *gradients = m->parts[PART_GRADIENTS];
    for (int64_t i = 0; i < n; i++) values[i] = (float)((world.rank % 7 + 1) * (i % 1021));
    copy_to_device(gradients, values, sizeof(float) * (size_t)n, m->device);
    reduce_start(gradients, n, 1, m->device);
    reduce_finish(m->device);
    copy_to_host(values, gradients, sizeof(float) * (size_t)n, m->device);

    Error error = NO_ERROR;
    int64_t factor = 0;
    for (int r = 0; r < world.ranks; r++) factor += r % 7 + 1;
    for (int64_t i = 0; i < n && !error.set; i++) {
        if (values[i] == (float)(factor * (i % 1021))) continue;
        error_set(&error,
                  "a sum over the ranks gave %g for %" PRId64
                  "; the network or its libraries are faulty: test them with nccl-tests",
                  values[i], factor * (i % 1021));
    }
    world_die_on(&error);

    double started = seconds_now();
    for (int round = 0; round < ROUNDS; round++) reduce_start(gradients, n, 1, m->device);
    reduce_finish(m->device);
    copy_to_host(values, gradients, sizeof(float), m->device);
    double bytes = sizeof(float) * (double)n;
    double rate = (int)ROUNDS * 2 * bytes * (1 - 1.0 / world.ranks) / (seconds_now() - started);
    free(values);
    if (world.rank > 0) return;
    (void)fprintf(stderr, "link     %s%s: %.1f GB/s, summing %s\n", world_library().s, machine_libraries().s,
                  rate / 1e9, as_bytes(bytes).s);
}

// A checkpoint is pieced together from all ranks, and replaces an older one. So first: are these one model, and a sane
// one? Of sharded weights, only the values that the operations read are on every rank.
static inline void team_check_weights(const Model* m, Error* error) {
    enum { CHUNK = 1 << 22 };
    bool sharded = m->params.shards > 1, finite = true;
    size_t size = sharded ? sizeof(floatX) : sizeof(float);
    const char* weights = sharded ? (const char*)m->values : (const char*)m->parts[PART_WEIGHTS];
    char* buffer = NEW(char, (size_t)CHUNK* size);
    uint32_t crc = 0;
    for (int64_t at = 0; at < m->params.size; at += CHUNK) {
        size_t count = (size_t)(m->params.size - at < CHUNK ? m->params.size - at : (int64_t)CHUNK);
        copy_to_host(buffer, weights + (size_t)at * size, count * size, m->device);
        crc = checksum(crc, buffer, count * size);
        for (size_t i = 0; i < count; i++) {
            uint16_t top;  // of a float, which is all of a bf16; an exponent of all ones is infinity or NaN
            memcpy(&top, buffer + (i + 1) * size - sizeof top, sizeof top);
            finite &= (top & 0x7f80) != 0x7f80;
        }
    }
    free(buffer);
    int rank = world_first_to_differ(crc);
    if (rank >= 0)
        error_set(error,
                  "the weights of rank %d differ from those of rank 0, so they were not saved; check that rank's "
                  "device, and run the same command again",
                  rank);
    if (!finite) error_set(error, "the weights are not finite, so they were not saved; resume with a lower --lr");
    world_agree(error);
}

#endif
