// Shuffles, votes and the other instructions by which the lanes of a warp exchange values. By the time one of these
// runs, `collective` in control.h has gathered the lanes, with their values in w->posted.
#pragma once

#include "access.h"
#include "control.h"

enum { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BUTTERFLY, SHUFFLE_INDEX };

// What a lane that takes no part gives is undefined, so it is poison.
HANDLER(shuffle) {
    const Lanes *b = operand(w, in, in->outputs + 1), *c = operand(w, in, in->outputs + 2);
    Lanes from, valid, result;
    EACH_VECTOR {
        Bits lane = LANE.vector[v], step = b->vector[v] & 31, segment = c->vector[v] >> 8 & 31;
        Bits limit = (lane & segment) | (c->vector[v] & 31 & ~segment), source = (lane & segment) | (step & ~segment);
        if (in->mode == SHUFFLE_UP) source = lane - step;
        if (in->mode == SHUFFLE_DOWN) source = lane + step;
        if (in->mode == SHUFFLE_BUTTERFLY) source = lane ^ step;
        valid.vector[v] = in->mode == SHUFFLE_UP ? (Bits)(lane >= limit + step) : (Bits)(source <= limit);
        from.vector[v] = (source & valid.vector[v]) | (lane & ~valid.vector[v]);
    }
    permute(&result, w->posted, &from);
    EACH_VECTOR result.vector[v] |= ((w->members.vector[v] & w->live) >> from.vector[v] & 1) - 1;
    assign(operand(w, in, 0), &result, mask);
    if (in->outputs == 2) assign(operand(w, in, 1), &valid, mask);
    return in + 1;
}

enum { VOTE_ALL, VOTE_ANY, VOTE_UNIFORM, VOTE_BALLOT };

HANDLER(vote) {
    Mask ayes = mask_of(w->posted) ^ truth(in->op[1].negated);
    Lanes result;
    EACH_LANE {
        Mask voters = w->members.lane[l] & w->live, votes = ayes & voters;
        bool passes = in->mode == VOTE_ANY ? votes != 0 : votes == voters || (in->mode == VOTE_UNIFORM && !votes);
        result.lane[l] = in->mode == VOTE_BALLOT ? votes : truth(passes);
    }
    assign(operand(w, in, 0), &result, mask);
    return in + 1;
}

HANDLER(match) {
    EACH_LANE_OF(mask) {
        Mask members = w->members.lane[l] & w->live, equal = 0;
        for (int other = 0; other < 32; other++) {
            bool high = in->type.bytes == 4 || w->posted[1].lane[other] == w->posted[1].lane[l];
            equal |= (Mask)(high && w->posted[0].lane[other] == w->posted[0].lane[l]) << other & members;
        }
        set_value(w, &in->op[0], l, in->mode == VOTE_ANY || equal == members ? equal : 0);
        if (in->outputs == 2) set_value(w, &in->op[1], l, truth(equal == members));
    }
    return in + 1;
}

static u32 reduced(const Warp* w, const Instruction* in, Mask members) {
    u32 total = w->posted[0].lane[first_lane(members)];
    Mask others = members & (members - 1);
    EACH_LANE_OF(others) total = combine(in->mode, in->type, total, w->posted[0].lane[l], 0);
    return total;
}

HANDLER(reduce) {
    u32 total = 0, members = 0;
    EACH_LANE_OF(mask) {
        if (members != w->members.lane[l]) total = reduced(w, in, (members = w->members.lane[l]) & w->live);
        set_value(w, &in->op[0], l, total);
    }
    return in + 1;
}

// __syncwarp: alone among these, it orders accesses to memory.
HANDLER(warp_barrier) {
    for (Mask members; mask; mask &= ~members) {
        members = w->members.lane[first_lane(mask)];
        synchronize_lanes(w, members);
    }
    return in + 1;
}

HANDLER(active_mask) {
    EACH_LANE_OF(mask) set_value(w, &in->op[0], l, mask);
    return in + 1;
}
